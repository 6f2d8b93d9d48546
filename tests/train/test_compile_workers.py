import os
import subprocess
import sys

import pytest

SCRIPT = """
import os, signal, time
from torch._inductor.async_compile import AsyncCompile
from vlm.train.compilation import start_compile_workers

signal.signal(signal.SIGTERM, lambda *_: print("heard"))
start_compile_workers()
pool = AsyncCompile.process_pool()
pool.submit(os.getpid).result()
work = pool.submit(time.sleep, 1)
os.killpg(0, signal.SIGTERM)
print(work.result(30))
"""


@pytest.mark.slow
def test_compiling_ends_although_the_whole_job_is_signalled():
    env, command = os.environ | {"TORCHINDUCTOR_COMPILE_THREADS": "2"}, [sys.executable, "-c", SCRIPT]
    done = subprocess.run(command, env=env, capture_output=True, text=True, start_new_session=True, timeout=200)
    assert (done.returncode, done.stdout.split()) == (0, ["heard", "None"]), done.stderr
