"""A systemd unit that keeps a node running, also after a reboot."""

import os
import pwd
import sys

from shoal.actors.deployment.folders import ClusterFolder, cache_folder
from shoal.client.errors import ShoalError, public_errors

_UNIT = """\
# Save this as /etc/systemd/system/shoal-{name}.service, stop the node if it is running, and run
#   sudo systemctl enable --now shoal-{name}
[Unit]
Description=Shoal node {name}
Wants=network-online.target
After=network-online.target
RequiresMountsFor={mounts}

[Service]
User={user}
Environment={environment}
ExecStart={command}
Restart=on-failure
RestartSec=5
# Only the control process gets SIGTERM. It hands over, and ends its children itself.
KillMode=mixed
# The node replaces a worker that is killed for memory. By default systemd would stop them all.
OOMPolicy=continue
LimitNOFILE=65536

[Install]
WantedBy=multi-user.target
"""


def service_unit(folder: ClusterFolder, name: str) -> str:
    with public_errors():
        config = folder.config()
    if (found := config.find(name)) is None:
        raise ShoalError(
            f"there is no node {name} in {folder.config_file}.\n"
            f"Add it with `shoal node start {name}`."
        )
    arguments = ["-P", "-m", "shoal.cli", "node", "start", found, "--foreground"]
    arguments += "--cluster", _quoted(folder.path).replace("$", "$$")
    return _UNIT.format(
        name=found,
        mounts=f"{_quoted(folder.path)} {_quoted(folder.data(found, config).path)}",
        user=pwd.getpwuid(os.getuid()).pw_name,
        environment=_quoted(f"SHOAL_CACHE={cache_folder()}"),
        command=" ".join([_quoted(sys.executable), *arguments]),
    )


def _quoted(value: object) -> str:
    """Quote a word for a unit file, following systemd.syntax(7)."""
    escapes = {"\\": "\\\\", '"': '\\"', "%": "%%"} | {chr(n): f"\\x{n:02x}" for n in range(32)}
    return f'"{str(value).translate(str.maketrans(escapes))}"'
