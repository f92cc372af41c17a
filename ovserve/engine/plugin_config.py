"""The `plugin_config` option: a device's properties, as JSON."""

from typing import Any

import msgspec

from ovserve.types import LoadError


def given_properties(plugin_config: str) -> dict[str, Any]:
    try:
        return msgspec.json.decode(plugin_config.strip() or "{}", type=dict[str, Any])
    except msgspec.DecodeError as error:
        raise LoadError(
            f'plugin_config must be a JSON object, such as {{"NUM_STREAMS": 1}}: {error}.'
        ) from error
