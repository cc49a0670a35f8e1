import uploader


def test_logs_a_loss():
    assert uploader.log(0.5) == 0.5
