"""SGLang's entry point to moesaic's plugin.

SGLang logs a plugin's exception and carries on without it. This lies outside the package, so that even a
failure to import that ends the program.
"""

import os
import traceback


def register() -> None:
    if os.environ.get("MOESAIC_SGLANG", "") in ("", "0"):
        return
    try:
        from moesaic.integrations import sglang

        sglang.register()
    except Exception as error:
        traceback.print_exc()
        raise SystemExit(f"MOESAIC_SGLANG is set, but moesaic's plugin cannot start: {error}") from error
