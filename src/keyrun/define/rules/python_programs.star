# Programs that the tasks of python:v1 run, with the project's own Python. They are no part of its interface.

SETTLE = r'''"""Makes a virtual environment the same bytes every time, and compiles it."""
import glob, os, py_compile, sys, warnings

venv = sys.argv[1]
for stamp in glob.glob(venv + "/lib/*/site-packages/*.dist-info/uv_cache.json"):
    if os.path.exists(stamp):
        os.remove(stamp)
        record = os.path.dirname(stamp) + "/RECORD"
        with open(record, "rb") as stream:
            kept = [line for line in stream if b".dist-info/uv_cache.json," not in line]
        with open(record, "wb") as stream:
            stream.writelines(kept)

# What a process compiled before can change the bytes that it writes, so the shares never depend on the machine.
SHARES = 4
sources = sorted(os.path.join(top, name) for top, _, names in os.walk(venv + "/lib") for name in names if name.endswith(".py"))
# Few of these are ever imported, and pytest brings hundreds of lexers.
sources = [path for path in sources if not any(part in path[len(venv):] for part in ("/tests/", "/pygments/lexers/", "/pygments/styles/"))]
warnings.simplefilter("ignore")
for share in range(SHARES):
    if os.fork() == 0:
        for source in sources[share::SHARES]:
            try:
                py_compile.compile(source, doraise=True, invalidation_mode=py_compile.PycInvalidationMode.UNCHECKED_HASH)
            except py_compile.PyCompileError:
                pass  # packages ship templates, and code for other versions
        os._exit(0)
sys.exit(any([os.wait()[1] for _ in range(SHARES)]))
'''

KEEP_GENERATED = r'''"""Copies what a build wrote into the sources. Inputs are all dated 2000-01-01."""
import os, shutil, sys

os.makedirs(sys.argv[1])
for top, folders, names in os.walk("/workspace"):
    unwanted = {".keyrun", "__pycache__"} | ({"target"} if "Cargo.toml" in names else set())
    folders[:] = [name for name in folders if name not in unwanted]
    for path in (os.path.join(top, name) for name in names):
        if os.lstat(path).st_mtime != 946684800 and not os.path.islink(path):
            copy = sys.argv[1] + path[len("/workspace"):]
            os.makedirs(os.path.dirname(copy), exist_ok=True)
            shutil.copy(path, copy)
'''

LIST_REQUIREMENTS = r'''"""Prints what the one project in an environment requires, with those extras."""
import email, glob, re, sys

venv, *extras = sys.argv[1:]
with open(glob.glob(venv + "/lib/*/site-packages/*.dist-info/METADATA")[0], encoding="utf-8") as stream:
    metadata = email.message_from_file(stream)


def decided(match):
    return 'os_name %s "posix"' % ("==" if re.sub(r"[-_.]+", "-", match[1]).lower() in extras else "!=")


for line in sorted(metadata.get_all("Requires-Dist", [])):
    named = re.findall(r"""extra\s*==\s*["']([^"']*)["']""", line)
    line = re.sub(r"""extra\s*==\s*["']([^"']*)["']""", decided, line)
    if not named or 'os_name == "posix"' in line:
        print(line)
'''
