import nbclient
import nbformat
import pytest

from tests.support.provider_rules import picture

WORK = f"sales.assign(n=sales.n * 2).to_csv('t.csv', index=False); open('c.png', 'wb').write({picture(8)!r})"
CELLS = [
    f"""
import pandas as pd
from roundpen import Agent
from roundpen.testing import ScriptedClient, call
client = ScriptedClient([call("python", code={WORK!r}), "It is **42** <script>", "Again."])
sales = pd.DataFrame({{"who": ["<img src=x>"], "n": [21]}})
session = Agent(client, "analyst").session_sync(variables={{"sales": sales}}, output_dir="out")""",
    "session.run('Double it.')",
    "session.run('Again.').answer, session.get('sales').equals(sales)",
    "session.close()",
]


@pytest.mark.timeout(300)
def test_a_session_spans_cells_and_a_result_shows_its_answer_tables_and_charts(tmp_path):
    notebook = nbformat.v4.new_notebook(cells=[nbformat.v4.new_code_cell(cell) for cell in CELLS])
    nbclient.NotebookClient(notebook, resources={"metadata": {"path": tmp_path}}).execute()
    page = notebook.cells[1].outputs[0].data["text/html"]
    for shown in (
        "<strong>42</strong> &lt;script&gt;",
        "<td>&lt;img src=x&gt;</td><td>42</td>",
        "data:image/png",
    ):
        assert shown in page
    assert notebook.cells[2].outputs[0].data["text/plain"] == "('Again.', True)"
