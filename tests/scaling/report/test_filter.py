from tests.scaling.report.reader import matching, tuned_table


def test_the_filter_matches_values_and_conditions(visit, tmp_path):
    (tmp_path / "t.csv").write_text(
        "name,tokens,lr,val_loss\na 1,589824,1e-4,2.19999999\n"
        "b,1.3B,3e-4,2.2\nc-d=8_l=2,5898240,,nan\n"
    )
    page = visit(tmp_path / "t.csv")
    for query, rows in {
        "589824": [0],
        "589,824": [0],
        "1.3e9": [1],
        "val_loss < 2.2": [0],
        "VAL_LOSS<=2.2 tokens > 1M": [1],
        "lr == 0.0003 or name = 'a 1'": [0, 1],
        "name != b and nan": [2],
        "2 < val_loss < 2.2": [0],
        "2.2 <= val_loss": [1],
        "1B ≥ tokens > 1M": [2],
        "lr < val_loss": [0, 1],
        "name in (b, “a 1”) && not (lr > 2e-4)": [0],
        "idx not in [0,2]": [1],
        "name is not b, tokens<1e6": [0],
        "lr = ''": [2],
        "d=8_l=2": [2],
        "val_loss <": [0, 1, 2],
        "loss < 3": [],
    }.items():
        assert matching(page, query) == rows, query
    assert "no column loss" in page.inner_text("#filter")
    assert "row 0" in page.inner_text("#best")


def test_the_filter_knows_the_fits_verdicts_and_says_what_it_does_not_understand(visit):
    table = tuned_table()
    page = visit(table)
    for query in ("fit = beaten", "in the fit != used", "not fit is used"):
        assert matching(page, query) == list(table.index[table.lr != 2e-4]), query
    assert matching(page, "residual % > 4%") == list(range(45, 54))
    for query, hint in {
        "fit = beat": "No row has fit = beat. It has beaten, used.",
        "30 < val_loss < 40": "No row has val_loss > 30. It runs from 2.",
        "val_loss => 3": "=> is none of = != < <= > >=",
        "val_loss < low": "< needs a number",
        "fit < 3": "holds no numbers",
        "tokens / params > 20": "“/” was not understood",
        "loss < 3": "no column loss in this page. It has val_loss",
        "3 < 4": "needs a column",
        "seed = 1)": "A ) has no (",
        "val_loss between 3 and 4": "No cell has “between”",
        "constructor": "No cell has “constructor”",
    }.items():
        assert matching(page, query) == [], query
        assert hint in page.inner_text("#filter"), query
    assert len(matching(page, "(seed = 1")) == len(table)
    assert "A ( is not closed. All rows are shown." in page.inner_text("#filter")
