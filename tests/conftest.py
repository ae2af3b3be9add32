import os
import signal

# Each core runs a test process, so PyTorch's and BLAS's thread pools would only contend.
os.environ.setdefault("OMP_NUM_THREADS", "1")
# A shell's background job ignores SIGINT, and the subprocesses under test would inherit that.
signal.signal(signal.SIGINT, signal.default_int_handler)

# Importing pinprick disables ONNX Runtime's telemetry, so it must precede the test modules.
import pinprick  # noqa: E402, F401
