from pathlib import Path

from quantport.cli import main


def test_the_docs_hold_the_current_table(capsys):
    assert main(["ops"]) == 0
    table = capsys.readouterr().out
    page = Path(__file__).parents[2] / "docs" / "quantized-operators.md"
    assert "`cadence::quantized_linear`" in table
    assert page.read_text().endswith(table), "replace the tables with the output of `quantport ops`"
