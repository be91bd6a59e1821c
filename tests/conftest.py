import gc
import os
import random

import pytest
import torch

# Triton reads this when it is imported, which torch may do at any point.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


gc.set_threshold(100_000)  # as the command line does; Python's own 700 slows imports by a third


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(items):
    """Of a test marked `grid(n)`, all but n cases are `exhaustive`.

    Each case that stays is the one with the most parameter values that none before it had.
    """
    grids = {}
    for item in items:
        if marker := item.get_closest_marker("grid"):
            grids.setdefault((item.function, *marker.args), []).append(item)
    for (_, kept), cases in grids.items():
        random.Random(0).shuffle(cases)
        seen = set()
        for _ in range(min(kept, len(cases))):
            best = max(cases, key=lambda case: len(values_of(case) - seen))
            seen |= values_of(best)
            cases.remove(best)
        for case in cases:
            case.add_marker("exhaustive")


def values_of(case):
    """Each parameter's name, with its value where that is a plain one."""
    return {
        (
            name,
            value if isinstance(value, str | int | float | None) else case.callspec.indices[name],
        )
        for name, value in case.callspec.params.items()
    }


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WMMD_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def brief(monkeypatch):
    """Fewer steps and fewer trees, for tests of the interface that fit many times."""
    from wmmd._search import learners, trees

    monkeypatch.setattr(learners, "_MIN_STEPS", 20)
    monkeypatch.setattr(trees, "_SIZES", ((4, 20),))
    monkeypatch.setattr(trees, "_AUX_SIZE", (4, 20))


@pytest.fixture
def cli(capsys):
    """Run a command in this process, check its exit status, and return all that it printed."""
    from wmmd.cli import main

    def run(*arguments, status=0):
        found = main([*map(str, arguments), "--quiet"])
        printed = "".join(capsys.readouterr())
        assert found == status, printed
        return printed

    return run


def draw_patients(agreement, seed):
    """A table in which the site goes with the diagnosis, and a reading gives the site away."""
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(seed)
    ill = rng.random(1000) < 0.4
    city = np.where(rng.random(1000) < agreement, ill, ~ill)
    return pd.DataFrame(
        {
            "marker": rng.normal(2 * ill).round(4),
            "reading": rng.normal(4 * city).round(4),
            "ward": rng.choice(["east", "west"], 1000),
            "diagnosis": np.where(ill, "ill", "well"),
            "site": np.where(city, "city", "village"),
        }
    )


@pytest.fixture(scope="session")
def patients():
    return draw_patients(agreement=0.85, seed=0)


@pytest.fixture(scope="session")
def reversed_patients():
    """New patients, among whom the site points the other way."""
    return draw_patients(agreement=0.1, seed=1)


@pytest.fixture
def read(tmp_path):
    """Read a table as `wmmd fit` does, and stop before any work. Give its roles and its inputs."""
    from wmmd._commands.request import Request
    from wmmd._commands.table import read_inputs, read_request

    def run(table, label="diagnosis", aux=("site",), **options):
        table.to_csv(tmp_path / "t.csv", index=False)
        labels = [label] if isinstance(label, str) else label
        request = Request(tmp_path / "t.csv", tmp_path, labels=labels, aux=list(aux), **options)
        data = read_request(request)
        data, inputs = read_inputs(data, data.spare)
        data.reading.finish()
        return data, inputs

    return run


@pytest.fixture(scope="session")
def visits():
    """120 patients with six visits each, whose features hold nothing of the diagnosis."""
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(0)
    people = pd.DataFrame(rng.normal(size=(120, 10))).add_prefix("x")
    people["diagnosis"], people["site"] = rng.choice(["ill", "well"], 120), rng.choice([*"AB"], 120)
    table = people.iloc[np.arange(720) // 6].reset_index(drop=True)
    return table.assign(x0=table["x0"] + rng.normal(0, 0.1, 720)).round(3)


@pytest.fixture
def decoded(monkeypatch):
    """The pictures that have been decoded, once for each time."""
    from wmmd._inputs.images import Display

    sources, show = [], Display.show
    monkeypatch.setattr(Display, "show", lambda *given: sources.append(given[1]) or show(*given))
    return sources
