"""What the tests of reports and of comparisons share."""

import jax.numpy as jnp
import numpy as np
from bs4 import BeautifulSoup

import covey as cv


def assert_inert(page):
    assert [x.text[:25] for x in page.select("script")] == ["// Shows a chart's values"]
    assert not page.select("img, b:-soup-contains('first'), link, iframe, [src]")
    assert "hit" not in page.title.text


def page_in(path):
    return BeautifulSoup(path.read_text(), "html.parser")


def private_run(folder, seed, ends=(), rounds=3, **more):
    noise = cv.aggregators.gaussian(3.0, delta=1e-5)
    aggregator = cv.aggregators.chain(cv.aggregators.clip(1.0), noise, *ends)
    algorithm = cv.Algorithm(lambda s, rows: (aggregator(cv.reduce(jnp.add, 0.0, rows)), {}), 0.0)
    job = cv.Job(algorithm, cv.data.iid(np.ones(2, "float32"), 2), rounds, seed=seed)
    return cv.simulate(job, folder, **more).history[-1]["epsilon"]
