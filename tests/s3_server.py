"""moto's S3 server on loopback, with faults: python -m tests.s3_server FOLDER

It prints its port, and notes each request in FOLDER/log. While FOLDER/fail or FOLDER/stall holds a
pattern, a request whose "METHOD path" matches it gets an error, or waits and is then dropped. One
that matches FOLDER/fail_once gets an error the first time.
"""

import logging
import re
import sys
import time
from pathlib import Path

from moto.server import create_backend_app
from werkzeug.serving import make_server

ERROR = b"<Error><Code>InternalError</Code><Message>Try again.</Message></Error>"


def main(folder):
    s3, failed = create_backend_app("s3"), set()

    def matches(fault, request):
        try:
            pattern = (folder / fault).read_text()
        except FileNotFoundError:
            return False
        return pattern and re.search(pattern, request)

    def application(environ, respond):
        request = f"{environ['REQUEST_METHOD']} {environ['PATH_INFO']}"
        with (folder / "log").open("a") as log:
            print(request, environ.get("HTTP_RANGE", "all"), file=log)
        fails = matches("fail", request) or (
            matches("fail_once", request) and request not in failed
        )
        while matches("stall", request):
            fails = True
            (folder / "stalled").touch()
            time.sleep(0.01)
        if not fails:
            return s3(environ, respond)
        failed.add(request)
        environ["wsgi.input"].read(int(environ.get("CONTENT_LENGTH") or 0))
        respond("500 Internal Server Error", [("Content-Length", str(len(ERROR)))])
        return [ERROR]

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, application, threaded=True)
    print(server.port, flush=True)
    server.serve_forever()


if __name__ == "__main__":
    main(Path(sys.argv[1]))
