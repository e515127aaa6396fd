"""Exit with a message if a build prerequisite is missing. This runs on any Python 3."""

import os
import shutil
import sys
import sysconfig

compiler = (os.environ.get("CC") or sysconfig.get_config_var("CC") or "cc").split()[0]
version = sys.version.split()[0]
if sys.version_info < (3, 14):  # noqa: UP036
    sys.exit("This needs Python 3.14 or later, not " + version + ": try `make PYTHON=python3.14`.")
if not shutil.which(compiler):
    sys.exit("This needs a C compiler, and there is no " + compiler + ": install GCC or Clang.")
if not os.path.exists(os.path.join(sysconfig.get_path("include"), "Python.h")):
    sys.exit("This needs Python's headers: on Debian and Ubuntu, install python3-dev.")
