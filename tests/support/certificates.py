"""A temporary certificate authority, and a server certificate for loopback."""

import subprocess


def create_certificates(directory):
    """Write public.crt and private.key to `directory`. Return the path of the CA certificate."""
    request = "openssl req -x509 -days 2 -nodes -newkey ec -pkeyopt ec_paramgen_curve:prime256v1"
    for command in (
        f"{request} -subj /CN=ca -keyout ca.key -out ca.pem -addext keyUsage=keyCertSign",
        f"{request} -subj /CN=server -keyout private.key -out public.crt -CA ca.pem -CAkey ca.key "
        "-addext subjectAltName=IP:127.0.0.1 -addext basicConstraints=CA:FALSE",
    ):
        subprocess.run(command.split(), cwd=directory, check=True, capture_output=True)
    return directory / "ca.pem"
