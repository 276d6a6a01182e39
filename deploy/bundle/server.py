"""What Claude Desktop starts."""

import os
import sys

# uv puts the bundle's own Python first, which agents must not inherit. A desktop program's PATH lacks the places where
# the agent CLIs are installed.
folders = [folder for folder in os.get_exec_path() if folder != os.path.dirname(sys.executable)]
usual = [os.path.expanduser("~/.local/bin"), "/opt/homebrew/bin", "/usr/local/bin"]
chosen = [folder] if os.path.isabs(folder := os.environ.pop("CLI_FOLDER", "")) else []
os.environ["PATH"] = os.pathsep.join(dict.fromkeys([*chosen, *folders, *usual]))

if sys.platform == "win32":
    from evex.cli import main

    sys.argv[1:] = ["serve", "--stdio"]
else:
    from mcp_bridge.__main__ import main

sys.exit(main())
