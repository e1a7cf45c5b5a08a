import pytest
import torch


@pytest.fixture(scope="session", autouse=True)
def require_cuda():
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU; test_mock_cuda.py runs a subset without one")
