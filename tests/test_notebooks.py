"""The notebooks, and how the library behaves in one."""

import os
import sys

import jax
import jupyter_client
import nbclient
import nbformat
import pytest

import jaxrlhf
from tests import tiny


@pytest.mark.parametrize("name", ["functions", "own_loop"])
def test_a_notebook_runs_with_every_cell_run_twice(name, model_folder, tmp_path):
    notebook = nbformat.read(tiny.ROOT / f"examples/{name}.ipynb", 4)
    sources = [cell.source for cell in notebook.cells if cell.cell_type == "code"]
    sources = [source.replace("distilbert/distilgpt2", str(model_folder)) for source in sources]
    notebook.cells = [nbformat.v4.new_code_cell(source) for source in sources for _ in range(2)]
    kernel = jupyter_client.AsyncKernelManager(transport="ipc", ip=str(tmp_path / "k"))
    kernel.kernel_spec.argv[0] = sys.executable
    client = nbclient.NotebookClient(notebook, kernel, timeout=200)
    client.execute(cwd=tmp_path, env=os.environ | {"IPYTHONDIR": str(tmp_path)}, cleanup_kc=True)
    assert any("image/png" in output.get("data", ()) for cell in notebook.cells for output in cell.outputs)


def test_states_and_rollouts_print_a_line_for_each_field():
    config = tiny.config()
    state = tiny.state(config)
    rollout = jaxrlhf.rollout(state, tiny.prompts(), tiny.GPT2, config)
    leaves = jax.tree.leaves(state.policy)
    assert f"  policy: {sum(x.size for x in leaves):,} numbers in {len(leaves)} arrays, 0.0 MB" in repr(state)
    assert "  kl_coef: 0.02\n" in repr(state) and len(repr(state).splitlines()) == 10
    assert "  prompts: tokens int32[8, 5] from 0 to 20, lengths int32[8] from 1 to 5\n" in repr(rollout)
    assert "  step: int32[]\n" in repr(jax.eval_shape(lambda: state))
    assert "  mask: (8, 6)\n" in repr(jax.tree.map(lambda x: x.shape, rollout))
    leaves[0].delete()
    assert "  policy: donated to a step" in repr(state)
