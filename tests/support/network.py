"""Several hosts on one machine: network and mount namespaces, connected to a bridge by veth pairs.

They are inside a user namespace, so they need no root and have no route outside the test.
"""

import subprocess

from scripts.debian import ensure_program


class VirtualHost:
    """Namespaces kept alive by a process that blocks on its stdin."""

    def __init__(self, unshare):
        argv = [*unshare, "--net", "--mount", "sh", "-c", "echo; exec cat"]
        self.process = subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert self.process.stdout.readline(), "this user cannot make namespaces"
        self.prefix = [
            "nsenter",
            f"--target={self.process.pid}",
            "--user",
            "--net",
            "--mount",
            "--preserve-credentials",
        ]
        self.run_ip("link set lo up")

    def run(self, *argv):
        return subprocess.run([*self.prefix, *argv], check=True, stdout=subprocess.PIPE, text=True).stdout

    def run_ip(self, *commands):
        for command in commands:
            self.run(ensure_program("ip", "iproute2"), *command.split())


class VirtualNetwork:
    address = "10.77.0.1"
    """The address of `hub`, the host that has the bridge."""

    def __enter__(self):
        self.hub, self._hosts = VirtualHost(["unshare", "--map-root-user"]), []
        # Otherwise the bridge takes a port's MAC address, and changes it when that port is disconnected.
        bridge = "link add hub address 02:00:00:00:00:01 type bridge"
        self.hub.run_ip(bridge, f"address add {self.address}/24 dev hub", "link set hub up")
        return self

    def __exit__(self, *_):
        for host in (*self._hosts, self.hub):
            host.process.communicate()

    def add_host(self, *private_directories):
        """Add a host that has an empty tmpfs at each of `private_directories`."""
        host = VirtualHost([*self.hub.prefix, "unshare"])
        self._hosts.append(host)
        number = len(self._hosts) + 1
        host.veth_name = f"veth{number}"
        self.hub.run_ip(
            f"link add {host.veth_name} type veth peer name eth0 netns {host.process.pid}",
            f"link set {host.veth_name} master hub up",
        )
        host.run_ip(f"address add 10.77.0.{number}/24 dev eth0", "link set eth0 up")
        for directory in private_directories:
            host.run("mount", "-t", "tmpfs", "private", directory)
        return host

    def disconnect_host(self, host):
        """Drop the packets of `host` without notifying either end."""
        self.hub.run_ip(f"link set {host.veth_name} nomaster")

    def reconnect_host(self, host):
        self.hub.run_ip(f"link set {host.veth_name} master hub")
