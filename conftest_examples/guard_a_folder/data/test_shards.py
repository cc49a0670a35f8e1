def test_reads_a_shard(tmp_path):
    (tmp_path / "shard").write_bytes(b"HEAD")
    with open(tmp_path / "shard", "rb") as shard:
        assert shard.read() == b"HEAD"
