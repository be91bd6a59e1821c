import os

import pytest
import torch

# Triton reads this when it is imported, which torch may do at any point.
if not torch.cuda.is_available():
    os.environ["TRITON_INTERPRET"] = "1"


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("WMMD_CACHE", str(tmp_path / "cache"))


@pytest.fixture
def brief(monkeypatch):
    """Fewer steps and fewer trees, for tests of the interface that fit many times."""
    from wmmd.method import learners, trees

    monkeypatch.setattr(learners, "_LEAST_STEPS", 20)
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


@pytest.fixture(scope="session")
def patients():
    """A table in which the site predicts the diagnosis, and a reading gives the site away."""
    import numpy as np
    import pandas as pd

    rng = np.random.default_rng(0)
    ill = rng.random(1000) < 0.4
    city = np.where(rng.random(1000) < 0.85, ill, ~ill)
    return pd.DataFrame(
        {
            "marker": rng.normal(2 * ill).round(4),
            "reading": rng.normal(4 * city).round(4),
            "ward": rng.choice(["east", "west"], 1000),
            "diagnosis": np.where(ill, "ill", "well"),
            "site": np.where(city, "city", "village"),
        }
    )
