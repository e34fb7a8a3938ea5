"""Data from pandas."""

import numpy as np
import pandas as pd
import pytest

from catto_jax.data.readers.sources import read_records
from catto_jax.data.readers.storage import as_source
from catto_jax.data.settings import DataSettings
from catto_jax.predictions.reading import read_predictions
from catto_jax.runtime.errors import UserError

TABLE = pd.DataFrame(
    {"question": ["Q", "R"], "A": [5, 7], "B": [6, 8], "C": [9, None], "answer": ["C", "A"]}
)


def read(data):
    return read_records(as_source(data, "data"), DataSettings(answer_by="text"))


@pytest.mark.parametrize(
    "given",
    [
        lambda frame: frame,
        lambda frame: frame.convert_dtypes(),
        lambda frame: frame.to_dict("records"),
        lambda frame: frame.to_dict("list"),
        lambda frame: frame.to_dict("series"),
        lambda frame: [row for _, row in frame.iterrows()],
        lambda frame: pd.Series(frame.to_dict("records")),
        lambda frame: [row | {"D": pd.NA, "passage": pd.NaT} for row in frame.to_dict("records")],
    ],
)
def test_an_empty_cell_is_no_option_and_leaves_integers_whole(given):
    found = [(q.id, q.prompt.text, q.replies, q.answer) for q in read(given(TABLE))]
    assert found == [(0, "Q", ("5", "6", "9"), 2), (1, "R", ("7", "8"), 0)]


def test_nan_in_a_list_or_a_file_is_no_option_either(file):
    row = {"question": "Q", "choices": ["x", "y", np.nan], "answer": np.nan, "passage": np.nan}
    in_array = pd.DataFrame([row | {"choices": np.array(row["choices"], object)}])
    for data in ([row], in_array, file([row])):
        (found,) = read(data)
        assert (found.prompt.text, found.replies, found.answer) == ("Q", ("x", "y"), None)
    with pytest.raises(UserError, match="option is missing.*keep_default_na"):
        read([row | {"choices": ["x", np.nan, "y"]}])


@pytest.mark.parametrize(
    ("frame", "ids"),
    [
        (TABLE.assign(id=["p", "q"]).set_index("id"), ["p", "q"]),
        (TABLE.assign(qid=[0, 7]).set_index("qid"), [0, 7]),
        (TABLE.set_axis(["p", "q"]), ["p", "q"]),
        (TABLE[TABLE.question == "R"], [1]),
        (TABLE.assign(topic="t", n=[3, 4]).set_index(["topic", "n"]), ["t/3", "t/4"]),
        (TABLE.assign(ID=[8.0, 9.0]).set_axis(["p", "q"]), [8, 9]),
        (pd.concat([TABLE, TABLE]), [0, 1, 2, 3]),
        (TABLE.set_index("question"), ["Q", "R"]),
    ],
)
def test_an_index_gives_the_ids(frame, ids):
    assert [question.id for question in read(frame)] == ids


@pytest.mark.parametrize("kind", ["csv", "parquet"])
def test_so_does_an_index_that_pandas_saved(tmp_path, kind):
    getattr(TABLE.set_axis(["p", "q"]), f"to_{kind}")(path := tmp_path / f"rows.{kind}")
    assert [question.id for question in read(path)] == ["p", "q"]


def test_a_series_is_a_column_or_is_refused_with_the_remedy():
    assert as_source(TABLE.question, "data").rows == [{"question": "Q"}, {"question": "R"}]
    for series in (TABLE.iloc[0], pd.Series([0.2, 0.9])):
        with pytest.raises(UserError, match="to_frame"):
            read(series)


def test_predictions_in_a_frame():
    frame = pd.DataFrame(
        {"logit_a": [1, 2], "logit_b": [3, 4], "logit_c": [5, None], "label": [0, None]},
        index=pd.MultiIndex.from_tuples([("law", 0), ("art", 0)], names=["subject", "row"]),
    )
    found = read_predictions(as_source(frame, "predictions"), "", by="subject")
    assert (found.ids.tolist(), found.groups.tolist()) == (["law/0", "art/0"], ["law", "art"])
    assert (found.classes.tolist(), found.labels[0]) == ([3, 2], 0)


def test_series_are_matched_by_their_index():
    confidence = pd.Series({"p": 0.9, "q": 0.2})
    columns = {"confidence": confidence, "correct": pd.Series({"q": False, "p": True})}
    found = read_predictions(as_source(columns, "predictions"), "")
    assert (found.values.tolist(), found.labels.tolist()) == ([0.9, 0.2], [1, 0])
    with pytest.raises(UserError, match="different indexes"):
        as_source(columns | {"correct": pd.Series([True, False])}, "predictions")
