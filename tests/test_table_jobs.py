"""From a TOML file to statistics, a model and predictions, against pandas and scikit-learn."""

import io
import json
import re
import tomllib

import numpy as np
import pandas as pd
import pytest
import scipy.stats
from deployment import covey
from reporting import page_in
from sklearn.linear_model import LogisticRegression, Ridge
from sklearn.metrics import roc_auc_score
from studies import job_file, pooled_model, question_offer, refusal, split, succeeding, visits

import covey as cv
from covey.deploy.questions import question_in

LIMITS = {"age": {"range": [20, 90]}, "dose": {"range": [0, 3000]}, "year": "text"}
LIMITS |= {"ward": {"categories": ["A", "B", "C"]}, "outcome": {"categories": ["well", "Ill"]}}

CURVE = {"time": "days", "event": "status", "until": 3}


def stats(path):
    out = succeeding("stats", path, "--json")
    return json.loads(out[out.index("{") :])


def trained(path):
    succeeding("simulate", path, "--out", path.parent / "run")
    return cv.open_run(path.parent / "run")


def predictions(folder, frame):
    frame.to_csv(folder / "new.csv", index=False)
    succeeding("predict", folder / "run", folder / "new.csv", "--out", folder / "scored.csv")
    return pd.read_csv(folder / "scored.csv", dtype={"patient id": str})


def logistic():
    return pooled_model(LogisticRegression(tol=1e-9, max_iter=1000), ["age", "dose"], ["ward"])


@pytest.fixture(scope="module")
def fitted(tmp_path_factory):
    folder, frame = tmp_path_factory.mktemp("fitted"), visits()
    lost = frame[:3].assign(outcome=["", "?", "Ill"], hospital=["north", "south", ""])
    path = job_file(folder, pd.concat([frame, lost]))
    return folder, succeeding("simulate", path, "--out", folder / "run")


def test_statistics_equal_those_of_pandas(tmp_path):
    frame = visits()
    frame.loc[frame.hospital == "south", "ward"] = frame.ward.str.lower()
    found = stats(path := job_file(tmp_path, frame))
    assert (found["clients"], found["rows"]) == (3, 400)
    for name in ("age", "dose", "year"):
        expected = frame[name].describe()[["count", "mean", "std", "min", "max"]].to_dict()
        assert {key: found["columns"][name][key] for key in expected} == pytest.approx(expected)
    assert found["columns"]["dose"]["missing"] == frame.dose.isna().sum()
    wards = {text.upper(): count for text, count in found["columns"]["ward"]["categories"].items()}
    assert wards == frame.ward.str.upper().value_counts().to_dict()
    assert found["columns"]["patient id"] == {
        "kind": "text",
        "count": 400,
        "missing": 0,
        "hidden": 0,
    }
    assert "Ill: " in succeeding("stats", path)


@pytest.mark.slow
@pytest.mark.parametrize("secure", [False, True])
def test_further_statistics(tmp_path, secure):
    frame = visits().assign(died=lambda f: f.outcome == "Ill").astype({"died": int})
    frame["patient id"] = frame.index % 150
    wishes = {"quantiles": [0, 0.5], "bins": 7, "correlations": True, "distinct": "Patient ID"}
    wishes["survival"] = {"time": "age", "event": "died", "until": 80, "every": 20}
    wishes["survival"] |= {"event": "outcome", "positive": "ill"} if secure else {}
    path = job_file(tmp_path, frame, columns=LIMITS, stats=wishes, privacy={"secure": secure})
    found = stats(path)
    dose, ward = found["columns"]["dose"], found["columns"]["ward"]
    assert dose["quantiles"] == pytest.approx({"0": frame.dose.min(), "0.5": frame.dose.median()})
    assert (
        dose["histogram"]["counts"] == np.histogram(frame.dose.dropna(), 7, (0, 3000))[0].tolist()
    )
    assert (ward["categories"]["B"], ward["other"]) == ((frame.ward == "B").sum(), 20)
    assert found["correlations"]["age"]["dose"] == pytest.approx(frame.age.corr(frame.dose))
    assert found["columns"]["patient id"]["distinct"] == pytest.approx(150, abs=3)
    curve = scipy.stats.ecdf(scipy.stats.CensoredData.right_censored(frame.age, frame.died == 0)).sf
    assert found["survival"]["survival"] == pytest.approx(curve.evaluate(np.arange(0, 81, 20)))
    assert found["survival"]["at_risk"][2] == (frame.age >= 40).sum()
    assert found["survival"]["events"][2] == frame.died[frame.age.between(21, 40)].sum()
    assert all(word in succeeding("stats", path) for word in ("50%", "█", "correlation", "at_risk"))


def test_statistics_with_noise(tmp_path):
    frame = visits(4000)
    found = stats(
        job_file(tmp_path, frame, columns=LIMITS, privacy={"epsilon": 4}, stats={"bins": 4})
    )
    assert 3.9 < found["epsilon"] <= 4
    assert 0 < abs(found["columns"]["age"]["mean"] - frame.age.mean()) < 1
    assert found["columns"]["ward"]["categories"]["A"] == pytest.approx(
        (frame.ward == "A").sum(), abs=50
    )
    assert "min" not in found["columns"]["age"]


def test_noise_repeats_only_with_a_seed_and_then_says_that_it_protects_nobody(tmp_path):
    def twice(**train):
        path = job_file(tmp_path, columns=LIMITS, privacy={"epsilon": 1}, train=train)
        first, second = stats(path), stats(path)
        told = ["protects nobody" in text for text in (str(first), succeeding("stats", path))]
        return [first == second, *told]

    assert (twice(), twice(seed=0)) == ([False] * 3, [True] * 3)


def test_scores_without_noise_pick_no_private_model(tmp_path):
    path = job_file(tmp_path, columns=LIMITS, privacy={"epsilon": 1}, train={"rounds": 2})
    succeeding("simulate", path, "--out", tmp_path / "run")
    assert [file.name for file in (tmp_path / "run").glob("*.safetensors")] == ["model.safetensors"]


def test_a_logistic_model_is_the_pooled_one(fitted):
    (folder, out), (train, test) = fitted, split(visits(), "hospital")
    run, expected = cv.open_run(folder / "run"), logistic().fit(train, train.outcome)
    scored = predictions(folder, test)
    np.testing.assert_allclose(
        scored.probability_well, expected.predict_proba(test)[:, 1], atol=2e-3
    )
    assert scored["patient id"].tolist() == test["patient id"].tolist()
    last = run.history[-1]
    assert last["test_accuracy"] == pytest.approx((scored.prediction == scored.outcome).mean())
    area = roc_auc_score(test.outcome, scored.probability_well)
    assert last["test_auc"] == pytest.approx(area, abs=2e-3)

    north = scored[scored.hospital == "north"]
    assert run.by_client["north"]["rows"] == len(north)
    assert run.by_client["north"]["accuracy"] == pytest.approx(
        (north.prediction == north.outcome).mean()
    )
    assert (run.by_client["west"]["auc"], run.by_client["west"]["alone_accuracy"]) == (None, 1)
    prepare, (own, held) = expected[0], (f[f.hospital == "north"] for f in (train, test))
    alone = LogisticRegression(tol=1e-9).fit(prepare.transform(own), own.outcome)
    area = roc_auc_score(held.outcome, alone.decision_function(prepare.transform(held)))
    assert run.by_client["north"]["alone_auc"] == pytest.approx(area, abs=5e-3)

    for note in (
        "dropped 2 of the rows",
        "dropped 1 of its rows",
        "`patient id` is",
        "`year` is the",
        "the training rows of `outcome` are Ill: ",
    ):
        assert note in out
        assert note.replace("`", "") in page_in(folder / "run/report.html").text


def test_a_new_file_may_differ_and_its_text_stays_text(fitted):
    folder, names = fitted[0], ["=1+1", "-5", "@x", "007"]
    new = visits()[20:24].drop(columns=["outcome", "year"]).assign(**{"patient id": names})
    expected = predictions(folder, new)
    assert expected["patient id"].tolist() == ["'=1+1", "-5", "'@x", "007"]
    new.iloc[:, ::-1].rename(columns=str.upper).to_csv(
        folder / "b", sep=";", decimal=",", index=False
    )
    out = succeeding("predict", folder / "run/model.safetensors", folder / "b")
    assert (
        pd.read_csv(io.StringIO(out)).probability_Ill.tolist() == expected.probability_Ill.tolist()
    )

    unseen = predictions(folder, new.assign(ward="Z")).probability_Ill
    assert unseen.tolist() == predictions(folder, new.assign(ward="")).probability_Ill.tolist()
    new.drop(columns="age").to_csv(folder / "c", index=False)
    assert "no column `age`" in covey("predict", folder / "run", folder / "c")[1]
    (folder / "d").write_text("patient id,age,dose,ward\n1,50,900,A\n2,60,800,B\nTotal,110,1700,\n")
    assert "seems to be a total" in covey("predict", folder / "run", folder / "d")[1]
    assert "itself" in covey("predict", folder / "run", folder / "b", "--out", folder / "b")[1]


def test_three_classes_and_a_measurement_are_the_pooled_ones(tmp_path_factory):
    train, test = split(visits(), "hospital", "stage")
    trained(job_file(folder := tmp_path_factory.mktemp("stage"), label="stage"))
    found = predictions(folder, test).filter(like="probability")
    np.testing.assert_allclose(
        found, logistic().fit(train, train.stage).predict_proba(test), atol=2e-3
    )

    run = trained(
        job_file(folder := tmp_path_factory.mktemp("cost"), label="cost", model={"kind": "Linear"})
    )
    train, test = split(visits(), "hospital", "cost", ["age", "dose", "year", "cost"])
    expected = pooled_model(Ridge(), ["age", "dose"], ["ward"]).fit(train, train.cost)
    np.testing.assert_allclose(
        predictions(folder, test).prediction, expected.predict(test), atol=0.5
    )
    assert run.history[-1]["test_r2"] == pytest.approx(expected.score(test, test.cost), abs=1e-4)
    error = np.sqrt(np.mean((expected.predict(test) - test.cost) ** 2))
    assert run.history[-1]["test_rmse"] == pytest.approx(error, rel=1e-3)


@pytest.mark.parametrize("label", ["outcome", "cost"])
def test_a_network_learns_what_no_line_can(tmp_path, label):
    a, b = np.random.default_rng(0).normal(size=(2, 1500))
    frame = pd.DataFrame({"a": 1e6 + 1e3 * a, "b": b / 1e3, "hospital": np.arange(1500) % 3})
    frame[label] = a * b > 0 if label == "outcome" else a * b
    last = trained(job_file(tmp_path, frame, label, model={"kind": "mlp"})).history[-1]
    assert last["test_accuracy" if label == "outcome" else "test_r2"] > 0.92


@pytest.mark.parametrize(
    "lines",
    [
        pytest.param({"train": {"compress": True}}, marks=pytest.mark.slow),
        pytest.param(
            {"train": {"compress": True}, "privacy": {"secure": True}}, marks=pytest.mark.slow
        ),
        {"privacy": {"epsilon": 3}},
        {"privacy": {"epsilon": 3, "secure": 2}, "train": {"compress": True}},
        {"privacy": {"epsilon": 3}, "model": {"kind": "mlp"}},
    ],
    ids=str,
)
def test_secure_sums_privacy_and_compression_are_a_line_each(tmp_path, lines):
    frame, privacy = visits(3000), lines.get("privacy", {})
    train = {"seed": 0} | lines.get("train", {})
    path = job_file(tmp_path, frame, columns=LIMITS, **lines | {"train": train})
    train, test = split(frame, "hospital", numbers=["age", "dose"])
    last = trained(path).history[-1]
    best = roc_auc_score(test.outcome, logistic().fit(train, train.outcome).decision_function(test))
    assert last["test_auc"] > best - 0.02
    assert last.get("epsilon", 0) == pytest.approx(privacy.get("epsilon", 0), rel=0.01)
    assert ("adds its own noise" in succeeding("explain", path)) is ("epsilon" in privacy)
    assert ("masked" in last) is ("secure" in privacy)


def test_labels_that_are_spelled_apart_or_rare_are_not_passed_over(tmp_path):
    frame = visits()
    spellings = {"north": ("yes", "no"), "south": ("Y", "no"), "west": ("yes", "no")}
    frame["outcome"] = [
        spellings[row.hospital][row.outcome == "well"] for row in frame.itertuples()
    ]
    out = covey("simulate", job_file(tmp_path, frame, data={"positive": "yes"}))[1]
    assert "south has ['no', 'y'] in `outcome`, and so none that is `positive`" in out
    frame.loc[frame.index[frame.hospital == "south"][:20], "outcome"] = "yes"
    out = covey("simulate", job_file(tmp_path, frame, data={"positive": "yes"}))[1]
    assert "['Y', 'yes'], which seem to mean the same" in out

    frame["outcome"] = np.where(frame.groupby("hospital").cumcount() < 4, "yes", "no")
    lines = {"privacy": {"min_cell": 5}, "train": {"rounds": 1}}
    lines["privacy"]["secure"] = False
    for data in ({}, {"positive": "yes"}):
        out = refusal("simulate", job_file(tmp_path, frame, data=data, **lines))
        assert "a class has fewer than 5 rows at a site for training" in out


def test_a_draft_is_a_schema_that_fits_its_file(tmp_path):
    visits().rename(columns={"age": 'a "g" e'}).to_excel(tmp_path / "north.xlsx", index=False)
    draft = tomllib.loads(succeeding("schema", tmp_path / "north.xlsx"))
    assert draft["data"] == {"files": {"north": str(tmp_path / "north.xlsx")}}
    assert draft["columns"]['a "g" e'] == {"range": [20, 90]}
    assert draft["columns"]["ward"] == {"categories": ["A", "B", "C", "D"]}
    assert draft["columns"]["patient id"] == "text"


@pytest.mark.parametrize(
    ("tables", "message"),
    [
        ({"train": {"round": 3}}, "Did you mean `rounds`, in [train]?"),
        ({"train": {"secure": True}}, "Did you mean `secure`, in [privacy]?"),
        ({"modle": {}}, "Did you mean `model`, as a heading?"),
        ({"stats": {"zzz": 1}}, "The keys in [stats] are quantiles,"),
        ({"train": {"rounds": 0}}, "train.rounds"),
        ({"model": {"kind": "forest"}}, '"logistic", "linear", "mlp" or "trees"'),
        ({"model": {"kind": "linear"}}, 'which need kind = "logistic"'),
        ({"label": "dose"}, 'which need kind = "linear"'),
        ({"label": "outcom"}, "no column `outcom`. Did you mean `outcome`?"),
        ({"label": "hospital"}, "is also the `client`"),
        ({"data": {"file": "lost.csv"}}, "lost.csv: No such file"),
        ({"data": {"files": {"a": "b"}}}, "either `files`, or `file`"),
        ({"columns": {"age": "integer"}}, '"number", "category", "date" or "text"'),
        ({"columns": {"age": {"range": [9, 1]}}}, "column `age`: a range is"),
        ({"columns": {"age": {"range": [30, 99]}}}, "is outside the range"),
        ({"columns": {"ward": "number"}}, "row 2, column `ward`: 'D' is not a number"),
        ({"privacy": {"epsilon": 1}}, "must give a `range` or the `categories` of age, dose,"),
        ({"privacy": {"delta": 0.1}}, "without an `epsilon`"),
        ({"privacy": {"epsilon": 1, "delta": 0.9}}, "Use at most 1e-3"),
        ({"stats": {"bins": 10**8}}, "<= 1000 - at `stats.bins`"),
        ({"stats": {"quantiles": [0.5] * 33}}, "<= 32 - at `stats.quantiles`"),
        ({"stats": {"survival": CURVE | {"until": 1e12, "every": 1e-300}}}, "over 100,000 steps"),
        ({"train": {"rounds": 10**6}, "privacy": {"epsilon": 1}}, "may be at most 10,000"),
        ({"train": {"rounds": 10**9}}, "<= 1000000 - at `train.rounds`"),
        ({"model": {"kind": "mlp", "hidden": [4096] * 8}}, "the limit is 33,554,432"),
    ],
    ids=lambda value: str(value)[:30],
)
def test_mistakes_name_the_way_out(tmp_path, tables, message):
    code, out = covey("simulate", job_file(tmp_path, **tables), "--out", tmp_path / "run")
    assert code == 1
    assert message in out
    assert not (tmp_path / "run").exists()


def test_a_site_with_a_rare_class_counts_in_the_auc_and_keeps_its_own(tmp_path):
    frame = visits()
    frame.loc[frame.hospital == "south", "outcome"] = "well"
    frame.loc[frame.index[frame.hospital == "south"][:8], "outcome"] = "Ill"
    south = split(frame, "hospital")[1].query("hospital == 'south'")
    assert 0 < (south.outcome == "Ill").sum() < 3
    run = trained(job_file(tmp_path, frame, privacy={"min_cell": 3}, train={"by_client": True}))
    test = split(frame, "hospital")[1]
    area = roc_auc_score(test.outcome, predictions(tmp_path, test).probability_well)
    assert run.history[-1]["test_auc"] == pytest.approx(area, abs=1e-3)
    assert (run.by_client["south"]["auc"], run.by_client["south"]["alone_auc"]) == (None, None)
    assert run.by_client["north"]["auc"] > 0.5


@pytest.mark.parametrize("flags", [[], pytest.param(["--rehearse"], marks=pytest.mark.slow)])
def test_each_site_may_have_its_own_decimal_sign(tmp_path, flags):
    (tmp_path / "us").write_text("age,gravity\n" + "70,1.012\n40,1.005\n" * 5)
    (tmp_path / "de").write_text("age;gravity\n" + "60;1,016\n50;1,019\n" * 5)

    def statistics(decimal):
        path = tmp_path / "job.toml"
        path.write_text(f'[data]\nfiles = {{ us = "us", de = "de" }}\ndecimal = {decimal}')
        return covey("stats", path, "--json", *flags)[1]

    assert "'ed', which is no key of `files`" in statistics('{ ed = "," }')
    out = statistics('{ de = "," }')
    assert json.loads(out[out.index("{") :])["columns"]["gravity"]["mean"] == pytest.approx(1.013)


def test_a_new_file_may_have_its_own_decimal_sign_and_its_gaps_are_noted(fitted):
    run, new = fitted[0] / "run", fitted[0] / "one row"
    new.write_text("age;dose;ward\n50;1.250;\n")
    assert "--decimal" in covey("predict", run, new)[1]
    out = succeeding("predict", run, new, "--decimal", ",")
    assert "1 of the rows lack `ward`" in out
    new.write_text("age;dose;ward\n50;1250;\n")
    assert out == succeeding("predict", run, new)


def test_sites_that_do_not_fit_together_are_noted(tmp_path):
    frame = visits(60, seed=1)[20:][["age", "ward", "outcome"]]
    frame.to_csv(tmp_path / "a", index=False)
    frame.assign(ward="ward " + frame.ward).to_csv(tmp_path / "b", index=False)
    frame.assign(outcome="").to_csv(tmp_path / "c", index=False)
    (path := tmp_path / "job.toml").write_text(
        '[data]\nfiles = { a = "a", b = "b", c = "c", d = "./a" }\n'
        'label = "outcome"\npositive = ["ill", "sick"]'
    )
    notes = re.findall("(?m)^note: (.*)", succeeding("simulate", path))
    assert [
        note
        for note in notes
        if not note.startswith(("dropped", "the training rows", "at sites with"))
    ] == [
        "d has the same file as a, so its rows count twice",
        "the values of `ward` at b are at no other site. If they mean the same, spell them alike",
        "c has no row with a `outcome`, and so takes no part",
        "no site tells of a training row whose `outcome` is ['sick'], which `positive` lists",
    ]


def job_on(folder, files, lines=""):
    for name, content in files.items():
        (folder / name).write_text(content)
    named = "".join(f'files.{name} = "{name}"\n' for name in files)
    (folder / "job.toml").write_text(f"[data]\n{named}{lines}")
    return folder / "job.toml"


def test_one_decimal_sign_for_several_sites_holds_only_where_it_suits_the_file(tmp_path):
    files = {"de": "x;y\n1,016;a\n", "us": "x\ty\n1,234\ta\n2,766\ta\n"}
    out = refusal("stats", job_on(tmp_path, files, 'decimal = ","'))
    assert "us: row 2, column `x`: '1,234' may be a fraction or thousands" in out
    assert "column `x`: '1,234' may be" in refusal("schema", tmp_path / "us")
    assert "range = [1000, 3000]" in succeeding("schema", tmp_path / "us", "--decimal", ".")


def test_classes_that_one_site_spells_apart_are_refused(tmp_path):
    files = {"a": "x,y\n1,ill\n2,well\n", "b": "x,y\n1,sick\n2,healthy\n"}
    for positive, words in {
        "": "the values of `y` at a, b are at no other site",
        'positive = "ill"': "b has ['healthy', 'sick'] in `y`, and so none that is `positive`",
    }.items():
        out = refusal("simulate", job_on(tmp_path, files, f'label = "y"\n{positive}'))
        assert words in out


def test_codes_that_differ_in_case_between_sites_are_refused_and_drafted_apart(tmp_path):
    out = refusal("stats", job_on(tmp_path, {"a": "g\nAA\nBB\n", "b": "g\nAa\nBB\n"}))
    assert "`g` has AA, Aa, where letter case may matter" in out
    (tmp_path / "c").write_text("g\n" + "AA\nAa\naa\n" * 10)
    assert tomllib.loads(succeeding("schema", tmp_path / "c"))["columns"] == {
        "g": {"categories": ["AA", "Aa", "aa"]}
    }


def test_a_model_learns_from_a_file_with_units_codes_and_a_subheader(tmp_path):
    rng, start = np.random.default_rng(0), 1_700_000_000_000_000
    weight, gene, late = rng.integers(50, 99, 60), rng.integers(0, 3, 60), rng.integers(0, 30, 60)
    due = start + weight + 100 * gene + late
    rows = zip(weight, np.array(["AA", "Aa", "aa"])[gene], start + late, due, strict=True)
    content = "weight,gene,seen,due,phone\n" + "Response," * 4 + "Response\n"
    content += "".join(f"{w} kg,{g},{s},{d},555{i * 7:07}\n" for i, (w, g, s, d) in enumerate(rows))
    lines = 'label = "due"\nsubheader = "Response"\n[model]\nkind = "linear"\nl2 = 0\n'
    genes = '[columns]\ngene = { categories = ["AA", "Aa", "aa"] }'
    run = trained(job_on(tmp_path, {"a": content}, lines + genes))
    assert run.weights["weights_0"].shape == (5, 1)  # without the phone
    (tmp_path / "new").write_text(f"weight,gene,seen,,note,note\n70 kg,aa,{start + 5},a,b,c\n")
    header, row = succeeding("predict", tmp_path / "run", tmp_path / "new").splitlines()[-2:]
    assert (header, row[:6]) == ("column 4,note,note,prediction", "a,b,c,")
    assert float(row[6:]) - start == pytest.approx(275, abs=0.5)


@pytest.mark.slow
@pytest.mark.parametrize("flags", [[], ["--rehearse"]])
def test_an_event_other_than_0_and_1_must_be_named(tmp_path, flags):
    def curve(extra="", days=3):
        rows = {"a": "1,1\n", "b": "2,2\n", "c": f"{days},1\n"}
        files = {site: "days,status\n" + row * 5 for site, row in rows.items()}
        wish = f'time = "days", event = "status", until = 3{extra}'
        return job_on(tmp_path, files, f"[stats]\nsurvival = {{ {wish} }}")

    assert "say which value is the event, as positive = 2" in refusal("stats", curve(), *flags)
    if not flags:
        assert stats(curve(", positive = 2"))["survival"]["survival"] == [1, 1, 0.5, 0.5]
        assert "no row's `status` is ['3']" in refusal("stats", curve(", positive = 3"))
        assert "a `days` below 0" in refusal("stats", curve(", positive = 2", days=-9))


def test_a_site_with_0_and_1_is_not_pooled_with_one_that_has_1_and_2(tmp_path):
    files = {"a": "days,status\n1,0\n2,1\n", "b": "days,status\n2,2\n3,1\n"}
    curve = '[stats]\nsurvival = { time = "days", event = "status", until = 3, positive = 2 }\n'
    for command, lines in (("stats", curve), ("simulate", 'label = "status"\npositive = 2')):
        assert "a has ['0', '1'] in `status`" in refusal(command, job_on(tmp_path, files, lines))
    listed = job_on(tmp_path, files, curve + "[columns]\nstatus = { categories = [0, 1, 2] }")
    assert stats(listed)["survival"]["survival"] == pytest.approx([1, 1, 2 / 3, 2 / 3])


def test_the_default_delta_suits_a_hundred_million_rows_at_sites(tmp_path):
    (path := tmp_path / "job.toml").write_text(
        '[data]\nfiles.north = "-"\nlabel = "y"\npositive = 1\n[privacy]\nepsilon = 3\n'
        "[train]\nrounds = 1\n[columns]\nx = { range = [0, 1] }"
    )
    assert question_in(question_offer(path, "train")).rules.noise.delta * 10**8 <= 0.1


def test_rows_that_are_added_to_a_file_move_none_into_the_held_out_part(tmp_path_factory):
    def held_out(frame):
        run = trained(job_file(tmp_path_factory.mktemp("job"), frame, train={"rounds": 1}))
        held = split(frame, "hospital")[1]
        assert {
            site: s["rows"] for site, s in run.by_client.items()
        } == held.hospital.value_counts().to_dict()
        return set(held.index)

    frame = visits().dropna()
    first, later = held_out(frame[:300]), held_out(frame[::-1])
    assert len(first) > 15
    assert later - set(frame.index[300:]) == first
