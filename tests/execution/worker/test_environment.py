"""A worker that did not fork has the settings that a fork would inherit."""


def test_settings_reach_a_fresh_worker_and_a_warm_one_follows_them_but_keeps_its_setups(run_script):
    run_script("""
        import csv, decimal, locale, os, socket, sys, time
        import numpy, parmap
        from PIL import ImageFile

        def setup():
            socket.setdefaulttimeout(9)
            return {"unused": 1}

        def seen(_, unused=None):
            import numpy, PIL.ImageFile
            return [
                sys.getrecursionlimit(), sys.get_int_max_str_digits(), csv.field_size_limit(), time.tzname,
                str(decimal.Decimal(2) / 3), numpy.geterr(), str(numpy.ones(2) / 3), locale.setlocale(locale.LC_ALL),
                PIL.ImageFile.LOAD_TRUNCATED_IMAGES, socket.getdefaulttimeout(),
            ]

        with parmap.get_executor("loky") as executor:
            for number, zone, name in [(3, "AAA3", "C.UTF-8"), (4, "BBB4", "C")]:
                before = seen(0)
                sys.setrecursionlimit(number * 1000)
                sys.set_int_max_str_digits(number * 1000)
                csv.field_size_limit(number)
                os.environ["TZ"] = zone
                time.tzset()
                decimal.getcontext().prec = number
                numpy.seterr(divide="raise" if number == 3 else "warn")
                numpy.set_printoptions(precision=number)
                locale.setlocale(locale.LC_TIME, name)
                ImageFile.LOAD_TRUNCATED_IMAGES = number == 3
                assert all(old != new for old, new in zip(before[:-1], seen(0)))
                (there,) = parmap.imap(seen, [0], setup=setup, backend=executor, num_proc=1)
                assert there == [*seen(0)[:-1], 9], there
    """)


def test_torch_has_the_callers_dtype_and_modes_even_where_the_function_imports_it(run_script):
    run_script("""
        import parmap, torch

        def seen(_):
            torch = __import__("torch")
            weights = torch.ones(2, 2, dtype=torch.float32, requires_grad=True)
            return str(torch.ones(1).dtype), (weights * 2).requires_grad, str((weights @ weights).dtype)

        torch.set_default_dtype(torch.float64)
        with torch.no_grad(), torch.autocast("cpu"):
            there = list(parmap.imap(seen, [0], backend="loky", num_proc=1))
        assert there == [("torch.float64", False, "torch.bfloat16")], there
    """)
