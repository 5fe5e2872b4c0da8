"""The peers' own environments."""

import dataclasses
import subprocess
import sys
from pathlib import Path

FOLDER = Path(__file__).parents[1] / ".peers"


@dataclasses.dataclass(frozen=True)
class Peer:
    title: str
    runner: str
    requirements: tuple[str, ...]
    python: str = sys.executable


PEERS = {
    "trl-ppo": Peer("TRL 1.12.0", "run_trl_ppo", ("trl==1.12.0", "torch==2.16.0", "requests")),  # Its last with PPO.
    "trl-grpo": Peer("TRL 1.21.0", "run_trl_grpo", ("trl==1.21.0", "torch==2.16.0", "requests")),
    "tunix": Peer("Tunix 0.1.7", "run_tunix", ("google-tunix==0.1.7", "jax{cuda}==0.11.2"), "python3.14"),
}


def install(name: str, device: str) -> Path:
    """The peer's Python. Its environment is made on first use, which is all that needs a network."""
    peer, folder = PEERS[name], FOLDER / f"{name}-{device}"
    if not (folder / "ready").exists():
        print(f"Installing {peer.title} in {folder}", file=sys.stderr)
        requirements = [text.format(cuda="[cuda13]" if device == "gpu" else "") for text in peer.requirements]
        try:
            subprocess.run([peer.python, "-m", "venv", folder], check=True)
            subprocess.run([folder / "bin/python", "-m", "pip", "install", "--quiet", *requirements], check=True)
        except OSError, subprocess.CalledProcessError:
            sys.exit(
                f"could not install {peer.title} with {peer.python}; give an environment with --python {name}=PATH"
            )
        (folder / "ready").touch()
    return folder / "bin/python"
