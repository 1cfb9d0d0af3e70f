import pytest

from scripts.check_private import main


@pytest.mark.parametrize(
    ("source", "status"),
    [
        ("def tool(trainer): return trainer._tasks", 1),
        ("def tool(trainer): return getattr(trainer, '_tasks')", 1),
        ("from workbench.engine.trainer import _helper", 1),
        ("def tool(layer): return layer._no_grad", 1),
        ("class A:\n def f(self): self._x = 1\ndef door(a): return a._x, a.__class__", 0),
    ],
)
def test_only_a_modules_own_private_names_pass(tmp_path, source, status):
    (tmp_path / "module.py").write_text(source)
    assert main(str(tmp_path)) == status
