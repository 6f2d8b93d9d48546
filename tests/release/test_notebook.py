import json
from pathlib import Path

import pytest

import vlm
from vlm.weights.history import History

ROOT = Path(__file__).parents[2]


@pytest.mark.slow
@pytest.mark.plots
def test_the_notebook_goes_from_rows_to_a_served_model(tiny, tmp_path, monkeypatch, capsys):
    cells = json.loads((ROOT / "examples/finetune.ipynb").read_text())["cells"]
    settings, *steps = ["".join(cell["source"]) for cell in cells if cell["cell_type"] == "code"]
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("PYTHONPATH", str(ROOT))
    exec(settings, names := {})
    names |= {"MODEL": str(tiny("smolvlm")), "TRAIN_ROWS": 8, "TEST_ROWS": 2, "MAX_NEW_TOKENS": 4}
    try:
        for step in steps:
            exec(step, names)
    finally:
        if "server" in names:
            names["server"].kill()
    assert f"step 2: loss {History(Path(names['RUN'])).metrics[-1]['loss']:.3f}" in capsys.readouterr().out
    served, labelled = names["reply"].choices[0].message.content, [row["prediction"] for row in names["labelled"]]
    evaluated = map(json.loads, Path(names["result"].files["predictions"]).read_text().splitlines())
    assert served and served == labelled[0] and labelled == [row["prediction"] for row in evaluated]
    scored = [row | {"prediction": json.dumps(row["answer"])} for row in names["test"]]
    assert vlm.score_predictions(scored, "json").score == 100
