"""The tables in benchmarks/ have the rows that were recorded, and the runner times them."""

import csv
import importlib
from pathlib import Path

import pytest

from lightop._tools.bench.runner import Row

FOLDER = Path(__file__).parents[2] / "benchmarks"
RESULTS = sorted(FOLDER.glob("results/*.csv"))
# The table of each file that is not named after one.
SOURCES = {"epyc_quantised": "quantised_cpu"}
OF_LIGHTOP_BENCH = ("epyc_two_threads",)


@pytest.fixture
def run(monkeypatch):
    monkeypatch.syspath_prepend(FOLDER)
    return importlib.import_module("run")


def rows_of(path):
    return list(csv.DictReader(path.read_text().splitlines()))


@pytest.fixture
def models(pytorch, run):
    return importlib.import_module("models")


def test_the_results_have_the_runners_columns():
    assert {tuple(rows_of(path)[0]) for path in RESULTS} == {Row._fields, Row._fields[:-1]}


def test_a_table_is_named_in_any_case(run):
    assert run.parser().parse_args(["GPU", "Einsum-CPU"]).tables == ["gpu", "einsum_cpu"]


@pytest.mark.cpu
def test_the_tables_have_every_recorded_row(eager_framework, run):
    framework, checked = eager_framework.framework, 0
    host = run.make_host(framework, "cpu")
    for path in (path for path in RESULTS if path.stem not in OF_LIGHTOP_BENCH):
        # The CPU's quantised contests are named after their peer.
        rows = [row for row in rows_of(path) if f" {framework} " in row["versions"]]
        rows = [row for row in rows if path.stem != "epyc_quantised" or row["op"] == "linear"]
        if rows:
            host.device = "cuda" if path.stem.startswith("h200") else "cpu"  # listing a table makes no tensor
            contests = run.contests_of(SOURCES.get(path.stem, path.stem.partition("_")[2]), host)
            assert {(row["op"], row["shape"]) for row in rows} <= {(each.op, each.shape) for each in contests}, path
            checked += 1
    assert checked


@pytest.mark.cpu
def test_a_run(eager_framework, run, tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(run.Host, "copy_bytes", 1 << 16)
    monkeypatch.setitem(run.TABLES, "einsum_cpu", run.TABLES["einsum_cpu"]._replace(threads=None))
    options = ["--framework", eager_framework.framework, "--rounds", "1", "--csv", str(tmp_path / "my_{}.csv")]
    run.main(["einsum_cpu", "--only", "EINSUM * 2x8x4x8*", "--first", "1", *options])
    rows = rows_of(tmp_path / "my_einsum_cpu.csv")
    assert [(row["op"], row["contender"]) for row in rows] == [
        ("einsum bqhd,bkhd->bhqk", c) for c in ("lightop", "eager")
    ]
    assert all(float(row["max_error"]) < 1e-6 and float(row["wall_us"]) > 0 for row in rows)
    assert "Geometric mean" in capsys.readouterr().out


@pytest.mark.cpu
def test_every_contender_of_a_job_starts_from_the_same_loss(models, monkeypatch):
    jobs = importlib.import_module("jobs")
    monkeypatch.setitem(models.JOBS, "tiny", jobs._causal("Llama", **jobs._decoder(100, 16, 24, 1, 2, 1)))
    rows = []
    for contender in ("stock", "lightop", "lightop-no-logits"):
        entry = models.Entry("tiny", contender, models.make_host("torch", "cpu"))
        entry.start()
        rows.append(entry.measure(rounds=1))
        assert entry.step() < rows[-1].first_loss
    assert [row.first_loss for row in rows] == pytest.approx([rows[0].first_loss] * 3, abs=1e-3)
    assert "lightop-no-logits" in models.table(rows)
    with pytest.raises(SystemExit, match="no job matches 'GPT-9'"):
        models.main(["--only", "GPT-9"])


@pytest.mark.cpu
@pytest.mark.full
def test_jobs_run_in_processes_of_their_own(models, tmp_path):
    options = "--only resnet* --contenders stock lightop --device cpu --rounds 1 --workers 2 --csv"
    models.main([*options.split(), str(tmp_path / "rows.csv")])
    assert [row["contender"] for row in rows_of(tmp_path / "rows.csv")] == ["stock", "lightop"]


@pytest.mark.cpu
@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("lightop_table --only layer_norm", "no row of lightop_table matches 'layer_norm'"),
        ("einsum permute --csv rows.csv", "--csv needs {}"),
        ("einsum --csv /no/such/folder/rows.csv", "its folder does not exist"),
        ("blocks --framework torch", "blocks is for paddle or oneflow on the CPU"),
    ],
)
def test_bad_arguments(pytorch, run, arguments, message, monkeypatch):
    monkeypatch.setitem(run.TABLES, "lightop_table", run.TABLES["lightop_table"]._replace(threads=None))
    with pytest.raises(SystemExit, match=message):
        run.main(arguments.split())
