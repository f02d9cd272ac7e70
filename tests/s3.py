"""A real S3 server on loopback, with dummy keys. As a program it prints its port and serves."""

import contextlib
import functools
import logging
import os
import subprocess
import sys
import time

SECRET = "s3cr3t/Of+TheTests"


@contextlib.contextmanager
def serving(delay_s=0.0, cheap_ranges=False):
    """Yields the `storage_options` for it. It has a bucket called "bucket".

    moto copies a whole object for each request, however short its range. `cheap_ranges` stops that.
    """
    import fsspec

    os.environ["AWS_EC2_METADATA_DISABLED"] = "true"
    command = [sys.executable, __file__, str(delay_s), "1" * cheap_ranges]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as server:
        url = f"http://127.0.0.1:{int(server.stdout.readline())}"
        options = {"key": "dummy-key", "secret": SECRET, "endpoint_url": url}
        fsspec.filesystem("s3", **options).mkdir("bucket")
        yield options


def main(delay_s, cheap_ranges):
    import threading

    from moto.s3.models import FakeKey
    from moto.server import create_backend_app
    from werkzeug.serving import make_server

    def delayed(environment, start):
        time.sleep(delay_s)
        return application(environment, start)

    if cheap_ranges:  # each upload makes a new key
        FakeKey.value = property(functools.lru_cache(4)(FakeKey.value.fget), FakeKey.value.fset)
    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    application = create_backend_app("s3")
    server = make_server("127.0.0.1", 0, delayed, threaded=True)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.server_port, flush=True)
    sys.stdin.read()  # until the parent closes it, or dies
    os._exit(0)


if __name__ == "__main__":
    main(float(sys.argv[1]), bool(sys.argv[2]))
