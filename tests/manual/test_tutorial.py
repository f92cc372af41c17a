from ovserve.cli import main
from tests.manual.pages import code_blocks, on_ports_of, run_python
from tests.serving import serving


def test_the_tutorial_works_as_written(tiny_model, tmp_path):
    node, client = code_blocks("docs/tutorial.md", "python")
    [graph] = code_blocks("docs/tutorial.md", "pbtxt")
    assert len(node.splitlines()) < 30
    (tmp_path / "hide.py").write_text(node)
    (tmp_path / "private.pbtxt").write_text(graph)

    assert main(["check", str(tmp_path / "private.pbtxt")]) == 0
    with serving("--config", "private.pbtxt", cwd=tmp_path) as server:
        printed = run_python(on_ports_of(server, client))
    assert printed.count("[hidden]") > 2, "two are the prompt's"
    assert "example.com" not in printed
