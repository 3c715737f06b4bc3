"""A plugin for pytest that keeps a run in the macOS mode short. Without `-p macos_mode`, nothing is left out.

Each worker is a new interpreter there. It takes half a second, or three if its test's module imports HF.
"""

import os
import re

import pytest

LEFT_OUT = {
    "for time: it starts workers for each of Hypothesis's examples": [
        r"any_mix_of_returned_rows_and_new_dicts",
        r"any_chunking_gives_the_plain_loops_rows",
        r"batches_are_fixed_by_position_whatever_the_chunks",
    ],
    "for time: it is about what is stored, and each of its workers imports HF": [
        r"test_map\.py::test_a_(map_after_a_selection|formatted_dataset_gives)",
        r"they_keep_their_features_too_also_on_workers",
        r"the_fingerprint_is_stable_so_hf_caches_its_maps\[.*mapped",
        r"hfs_dataset_outlives_ours|the_fingerprint_of_rows_in_memory|writes_a_shard_for_each_worker_that_hf_opens",
    ],
    "for time: the contract runs on loky, which is the default on macOS, and its first tests on the others": [
        r"test_contract\.py::(?!test_results_are|test_a_killed_worker).*\[(multiprocess|pathos|subprocess)",
    ],
    "Ray's own processes are native, so the mode cannot make them those of macOS": [r"\[ray[\]-]"],
    "for time: it imports torch": [r"torch|tensor"],
}


def pytest_configure():
    if hasattr(os, "memfd_create"):
        raise pytest.UsageError("the macOS mode is not on: this Python did not run the sitecustomize.py beside this")


def pytest_collection_modifyitems(items):
    for item in items:
        for reason, patterns in LEFT_OUT.items():
            if re.search("|".join(patterns), item.nodeid):
                item.add_marker(pytest.mark.skip(reason=reason))
