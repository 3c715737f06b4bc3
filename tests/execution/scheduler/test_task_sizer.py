from parmap.execution import TaskSizer


def new_sizer(total=None, min_units=1):
    return TaskSizer(0.1, min_units=min_units, max_units=1 << 20, workers=2, total=total)


def sizes(cost, total, **options):
    sizer = new_sizer(total, **options)
    while total:
        units = min(sizer.units(total), total)
        sizer.record(units, units * cost, 0)
        total -= units
        yield units


def test_chunks_start_small_grow_to_the_pace_and_shrink_at_the_tail():
    chunks = list(sizes(1e-4, 50_000))
    assert chunks[:4] == [1, 8, 64, 512]
    assert 999 <= max(chunks) <= 1000
    assert max(chunks[-3:]) <= 50


def test_slow_units_go_one_at_a_time_unless_the_job_sets_a_floor():
    assert set(sizes(1.0, 20)) == {1}
    assert next(sizes(1.0, 1024, min_units=64)) == 64
    assert next(sizes(1.0, 20, min_units=64)) == 10


def test_calls_that_overlap_go_in_few_equal_tasks():
    assert list(sizes(1e-3, 3000, min_units=1000)) == [750] * 4


def test_a_floor_for_fixed_costs_still_lets_workers_share_the_tail():
    sizer = new_sizer(1000)
    sizer.floor = 64
    assert [sizer.units(remaining) for remaining in (1000, 20)] == [64, 10]


def test_large_results_keep_chunks_small():
    sizer = new_sizer()
    sizer.record(100, 1e-4, 100 << 20)
    assert sizer.units(None) == 8


def test_growth_is_bounded_and_a_reset_starts_small_again():
    sizer, sizes = TaskSizer(max_units=50, first=3, growth=2), []
    for _ in range(6):
        sizes.append(sizer.units())
        sizer.record(sizes[-1], 1.0)
    sizer.reset()
    assert [*sizes, sizer.units()] == [3, 6, 12, 24, 48, 50, 3]


def test_the_tail_is_cut_no_finer_than_the_least_seconds():
    sizers = [TaskSizer(0.1, max_units=1024, workers=200, least_seconds=least) for least in (0, 0.25)]
    for sizer in sizers:
        sizer.record(8, 0.5)
    assert [sizer.units(300) for sizer in sizers] == [1, 4]
