"""Thread safety of the process-wide cuDNN attention flag."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from torch.backends.cuda import cudnn_sdp_enabled, enable_cudnn_sdp

from fairseq_dynfusion.nn.multihead import cudnn_attention_disabled

TIMEOUT_SECONDS = 30


@pytest.mark.parametrize("initial_value", [True, False])
def test_cudnn_attention_stays_disabled_until_last_thread_exits(request, initial_value):
    original_value = cudnn_sdp_enabled()
    request.addfinalizer(lambda: enable_cudnn_sdp(original_value))
    enable_cudnn_sdp(initial_value)
    worker_entered, main_exited = threading.Event(), threading.Event()

    def read_flag_after_main_exits():
        with cudnn_attention_disabled:
            worker_entered.set()
            assert main_exited.wait(TIMEOUT_SECONDS)
            return cudnn_sdp_enabled()

    with ThreadPoolExecutor(1) as executor:
        with cudnn_attention_disabled:
            flag_in_worker = executor.submit(read_flag_after_main_exits)
            assert worker_entered.wait(TIMEOUT_SECONDS)
        main_exited.set()
        assert flag_in_worker.result() is False
    assert cudnn_sdp_enabled() is initial_value
