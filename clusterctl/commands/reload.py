"""`clusterctl reload` applies the config file to a running cluster."""

from clusterctl.commands.options import Address, Name, open_admin
from clusterctl.launch.state import DEFAULT_NAME


def reload(name: Name = DEFAULT_NAME, address: Address = None) -> None:
    """Apply the config file's models, tenants, objectives and limits while serving. A bad file changes nothing."""
    with open_admin(name, address) as admin:
        reloaded = admin.reload()
    for line in (*(reloaded["changes"] or ["no model or tenant has changed"]), *reloaded["notes"]):
        print(line)
    if keys := reloaded["needs_restart"]:
        print(f"not applied, since only a restart can change them: {', '.join(keys)}")
