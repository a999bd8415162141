"""Says hello from a sandbox, and looks around. Run it with `emberd run examples/hello.py`."""

import getpass
import os
import platform


def shade(point: complex) -> str:
    """Darker the longer `point` takes to escape from the Mandelbrot set."""
    z = 0j
    for step in range(27):
        z = z * z + point
        if abs(z) > 2:
            return "  .:-=+*#"[step // 3]
    return "@"


for row in range(-7, 8):
    print("".join(shade(complex(column / 22, row / 7)) for column in range(-46, 14)).rstrip())

processes = sum(name.isdigit() for name in os.listdir("/proc"))
print(f"""
Hello from Python {platform.python_version()}, in a sandbox made for this one run.

  user       {getpass.getuser()}
  folder     {os.getcwd()}
  processes  {processes}""")
