"""Google Cloud's notice of preemption."""

import contextlib
import os
import threading

import httpx2

from jaxrlhf.stopping import StopRequest


def watch_for_preemption(stop: StopRequest) -> None:
    """Polls the VM's metadata server, which knows of a preemption before the system shuts down."""
    host = os.environ.get("GCE_METADATA_HOST", "metadata.google.internal")
    url = f"http://{host}/computeMetadata/v1/instance/preempted"

    def poll() -> None:
        with httpx2.Client(headers={"Metadata-Flavor": "Google"}, timeout=5, trust_env=False) as client:
            while not stop.reason:
                with contextlib.suppress(httpx2.HTTPError):
                    if client.get(url).text.strip() == "TRUE":
                        stop.reason = "a preemption notice"
                if stop.closed.wait(1):
                    return

    threading.Thread(target=poll, daemon=True).start()
