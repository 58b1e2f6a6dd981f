"""Real servers on loopback: PostgreSQL, nginx, and a proxy that inspects TLS."""

import contextlib
import datetime as dt
import glob
import os
import shutil
import socket
import subprocess
import tempfile
from pathlib import Path

import psycopg
import pytest
from cryptography import x509
from cryptography.hazmat.primitives import hashes
from deployment import free_port, until

from covey.federation.identity import PEM, new_key

PASSWORD = "p@ss:word/1"
NGINX = """
daemon off; master_process off; pid {folder}/nginx.pid; error_log {folder}/nginx.log; events {{}}
http {{
  access_log off;
  client_body_temp_path {folder}; proxy_temp_path {folder}; fastcgi_temp_path {folder};
  uwsgi_temp_path {folder}; scgi_temp_path {folder};
  server {{
    listen 127.0.0.1:{port} ssl;
    ssl_certificate {folder}/public.pem; ssl_certificate_key {folder}/public.key;
    location /v1/tunnel {{
      proxy_pass https://127.0.0.1:{inner};
      proxy_ssl_protocols TLSv1.3;
      proxy_http_version 1.1;
      proxy_set_header Upgrade $http_upgrade;
      proxy_set_header Connection upgrade;
    }}
    location / {{ proxy_pass https://127.0.0.1:{inner}; proxy_ssl_protocols TLSv1.3; }}
  }}
}}
"""


def program(name, *folders):
    if not (found := shutil.which(name, path=os.pathsep.join([*folders, os.defpath, "/usr/sbin"]))):
        (pytest.fail if os.environ.get("CI") else pytest.skip)(f"{name} is not installed")
    return found


@contextlib.contextmanager
def running(command, port, **keys):
    def answers():
        assert process.poll() is None
        with contextlib.suppress(OSError), socket.create_connection(("127.0.0.1", port)):
            return True

    with subprocess.Popen(list(map(str, command)), stdout=subprocess.DEVNULL, **keys) as process:
        try:
            until(answers, 60)
            yield process
        finally:
            process.terminate()


@contextlib.contextmanager
def postgresql():
    """Yields the URL without its password, and a connection. It will not run as root."""
    folders, port = glob.glob("/usr/lib/postgresql/*/bin"), free_port()
    keys = {"user": "nobody", "cwd": "/"} if os.geteuid() == 0 else {}
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "password").write_text(PASSWORD)
        if keys:
            shutil.chown(folder, "nobody")
        options = [
            f"{folder}/data",
            "-N",
            "-U",
            "ehr",
            "-A",
            "scram-sha-256",
            f"--pwfile={folder}/password",
        ]
        subprocess.run(
            [program("initdb", *folders), *options], check=True, capture_output=True, **keys
        )
        command = [
            program("postgres", *folders),
            "-D",
            f"{folder}/data",
            "-p",
            port,
            "-h",
            "127.0.0.1",
            "-k",
            "",
        ]

        def connected():
            with contextlib.suppress(psycopg.OperationalError):
                return psycopg.connect(
                    f"host=127.0.0.1 port={port} user=ehr dbname=postgres",
                    password=PASSWORD,
                    autocommit=True,
                )

        with running(command, port, **keys), until(connected) as connection:
            yield f"postgresql+psycopg://ehr@127.0.0.1:{port}/postgres", connection


@contextlib.contextmanager
def reverse_proxy(folder, port, inner):
    """nginx, with a certificate of its own for localhost. Yields that certificate's file."""
    key, now = new_key(folder / "public.key"), dt.datetime.now(dt.UTC)
    name = x509.Name.from_rfc4514_string("CN=public")
    builder = x509.CertificateBuilder(
        name, name, key.public_key(), 1, now - dt.timedelta(1), now + dt.timedelta(1)
    )
    names = x509.SubjectAlternativeName([x509.DNSName("localhost")])
    certificate = builder.add_extension(names, False).sign(key, hashes.SHA256())
    (folder / "public.pem").write_bytes(certificate.public_bytes(PEM))
    (folder / "nginx.conf").write_text(NGINX.format(folder=folder, port=port, inner=inner))
    with running([program("nginx"), "-e", folder / "nginx.log", "-c", folder / "nginx.conf"], port):
        yield folder / "public.pem"


@contextlib.contextmanager
def inspecting_proxy(folder, upstream, script=""):
    """mitmproxy, which trusts the authority in `upstream`. Yields a site's settings for it."""
    folder.mkdir()
    (folder / "script.py").write_text(script)
    options = {
        "confdir": folder,
        "ssl_verify_upstream_trusted_ca": upstream,
        "onboarding": "false",
        "connection_strategy": "lazy",
    }
    port, settings = free_port(), (f"--set={key}={value}" for key, value in options.items())
    command = [
        program("mitmdump"),
        "-q",
        "--listen-host=127.0.0.1",
        f"-p{port}",
        f"-s{folder}/script.py",
        *settings,
    ]
    with running(command, port, env={"PATH": os.defpath, "HOME": str(folder)}):
        yield {"proxy": f"http://127.0.0.1:{port}", "trust": str(folder / "mitmproxy-ca-cert.pem")}
