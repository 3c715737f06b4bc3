"""S3 through s3fs, against moto on loopback.

It runs in an interpreter of its own, because the threads of both would keep later tests from forking.
"""

SCRIPT = """
    import json
    import botocore.session, pytest
    from moto.server import ThreadedMotoServer
    from parmap import DataFileError, load_dataset

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    options = {"key": "dummy", "secret": "dummy", "endpoint_url": endpoint}
    client = botocore.session.Session().create_client(
        "s3", "us-east-1", endpoint_url=endpoint, aws_access_key_id="dummy", aws_secret_access_key="dummy"
    )
    client.create_bucket(Bucket="corpus")

    def put(name, rows):
        client.put_object(Bucket="corpus", Key=name, Body="".join(json.dumps(row) + "\\n" for row in rows))

    def load(files, format="json", **keywords):
        return load_dataset(format, data_files=files, split="train", **{"storage_options": options, **keywords})

    rows = [{"n": n, "pad": "x" * 500} for n in range(3000)]
    put("out/a.jsonl", rows[:2500])
    put("out/b.jsonl", rows[2500:])
    first = load("s3://corpus/out/*.jsonl")
    assert first.to_list() == rows
    assert load("s3://corpus/out", storage_options={"s3": options}).cache_files == first.cache_files

    stream, resumed, late = (load("s3://corpus/out/*.jsonl", streaming=True) for _ in range(3))
    assert [row for _, row in zip(range(2200), stream)] == rows[:2200]
    resumed.load_state_dict(stream.state_dict())
    assert list(resumed) == rows[2200:]

    put("out/b.jsonl", [{**row, "pad": "y" * 500} for row in rows[2500:]])
    assert load("s3://corpus/out/*.jsonl")[-1]["pad"][0] == "y"
    with pytest.raises(DataFileError, match="b.jsonl changed while it was in use"):
        list(late)
    with pytest.raises(FileNotFoundError, match="s3://corpus/absent"):
        load("s3://corpus/absent")

    signed = [client.generate_presigned_url("get_object", {"Bucket": "corpus", "Key": "out/a.jsonl"}, seconds)
              for seconds in (600, 900)]
    assert signed[0] != signed[1]
    assert load(signed[0], storage_options=None).cache_files == load(signed[1], storage_options=None).cache_files

    first.select([0]).to_parquet("s3://corpus/table/lang=de/0.parquet", storage_options=options)
    client.put_object(Bucket="corpus", Key="table/_SUCCESS", Body=b"")
    assert load("s3://corpus/table", "parquet", partitioning="hive").to_list() == [{**rows[0], "lang": "de"}]
"""


def test_files_on_s3_are_listed_cached_streamed_and_checked(run_script):
    run_script(SCRIPT, env={"AWS_ACCESS_KEY_ID": "dummy", "AWS_SECRET_ACCESS_KEY": "dummy"})
