"""A partition's labels as counts, as a figure and in a notebook."""

import numpy as np
import pandas as pd
import pytest
from bs4 import BeautifulSoup
from matplotlib import pyplot

import covey as cv


@pytest.fixture(autouse=True)
def closed_figures():
    yield
    pyplot.close("all")


def cells_of(clients):
    page = BeautifulSoup(clients._repr_html_(), "html.parser")
    return page.p.text, [[cell.text for cell in row] for row in page.find_all("tr")]


def test_counts_are_those_of_pandas_and_numeric_targets_come_in_intervals():
    rng = np.random.default_rng(0)
    site, y = rng.choice(["n", "s", "w"], 200), rng.choice(["cat", "dog", "eel"], 200)
    counts = cv.data.by_key((np.ones(200), y), site).label_counts()
    assert counts.to_dict() == pd.crosstab(site, y).to_dict()
    counts = cv.data.by_key((np.ones(200), price := rng.normal(size=200)), site).label_counts()
    assert counts.sum().tolist() == [20] * 10
    assert counts.loc["s"].tolist() == [
        sum(x in interval for x in price[site == "s"]) for interval in counts.columns
    ]


def test_a_notebook_shows_sizes_and_labels_with_users_text_as_text():
    rows = {"<b>&": ([1, 2, 3], ["<i>", "dog", "dog"]), "none": ([], [])}
    text, table = cells_of(cv.data.from_clients(rows))
    assert "from 0 to 3, with a median of 1.5. 1 of them has no rows." in text
    assert table == [
        ["client", "rows", "label <i>", "label dog"],
        ["<b>&", "3", "1", "2"],
        ["none", "0", "0", "0"],
    ]
    text, table = cells_of(cv.data.iid({"<u>": np.arange(22)}, 11))
    assert "<u>" in text
    assert text.endswith("partitioned by iid(). The table shows the first 10.")
    assert table[1:] == [[str(i), "2"] for i in range(10)]
    assert "`<s>` at the sites" in cells_of(cv.data.at_sites("<s>", like=np.ones(2)))[0]


def test_of_a_billion_clients_a_notebook_loads_none_and_a_plot_a_thousand():
    loaded = []
    clients = cv.data.from_function(lambda i: loaded.append(i) or ([0.5], [i % 3]), 10**9)
    loaded.clear()
    assert "loaded as they are needed" in cells_of(clients)[0]
    assert loaded == []
    assert clients.plot().axes[1].get_xlabel().startswith("1,000 of the 1,000,000,000 clients")
    assert len(set(loaded)) == len(loaded) == 1000


def test_the_plot_stacks_each_clients_shares_below_its_size():
    rows = {"$a^$": ([1] * 4, ["_x", "_x", "_x", "$y^$"]), "b": ([1], ["$y^$"]), "c": ([], [])}
    figure = cv.data.from_clients(rows).plot()
    figure.canvas.draw()
    above, axes = figure.axes
    assert above.patches[0].get_data().values.tolist() == [4, 1, 0]
    assert [text.get_text() for text in axes.get_xticklabels()] == list(rows)
    legend, areas = axes.get_legend(), {x.get_facecolor(): x.get_data() for x in axes.patches}
    shares = {
        text.get_text(): ((area := areas[key.get_facecolor()]).values - area.baseline).tolist()
        for text, key in zip(legend.get_texts(), legend.legend_handles, strict=True)
    }
    assert shares == {"_x": [0.75, 0, 0], "$y^$": [0.25, 1, 0]}


def test_many_labels_make_a_heat_map_with_clients_in_order_of_their_commonest():
    y = np.repeat(np.arange(40), np.arange(1, 41))
    above, axes, _ = cv.data.by_key((y, y), -y).plot().axes
    assert (axes.images[0].get_array() == np.eye(40)).all()
    assert above.patches[0].get_data().values.tolist() == list(range(1, 41))
