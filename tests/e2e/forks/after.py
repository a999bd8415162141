"""Carries on from `before.py`, and prints only what is the same in any process that does."""

# ruff: noqa: F821
import stat
import subprocess
import sys
import threading
import time

one, ten = 1.0, 10.0
print((one / ten).hex(), libm.fegetround())
libm.fesetround(0)
print(reference() is node.me, id(node) == identity, running.send(2), next(endless))
print(list(words) == order, "7" in words, seeded.random(), next(pattern).span())
digest.update(b" and half")
print(digest.hexdigest(), len(zlib.decompress(packed + packer.flush())), callback(1))
print(database.execute("select n + 1 from t").fetchall(), decimal.Decimal(1) / 3)

growing += range(400_000)
large += b"y" * (5 << 20)
small = [bytes(2000) for _ in range(5000)]
print(sum(growing), large.count(b"x"), large.count(b"y"), any(map(any, small)), depth(400))
del small
libc.malloc_trim(0)
private.madvise(mmap.MADV_DONTNEED, 8192, 4096)
private.resize(4 << 20)
libc.mprotect(hidden_at, 4096, 1)
print(private[:4], private[8192:8196], private[-1], hidden[:6], lock.acquire(False))
wiped[:4] = b"mine"
sys.stdout.flush()
if os.fork() == 0:
    shared[:2] = b"SH"
    lock.release()
    os._exit(wiped[0])
print(os.wait()[1], shared[:6], lock.acquire(False))

print(os.path.basename(os.getcwd()), oct(os.umask(0)), resource.getrlimit(resource.RLIMIT_NOFILE))
os.chdir("..")
print(os.read(reading, 2), os.read(duplicate, 2), os.read(separate, 2), os.get_inheritable(reading))
appending.write("and more")
appending.close()
mapped[:4] = b"both"
os.write(pipe[1], b"piped")
print(os.read(pipe[0], 9), copied[:5], flush=True)
os.write(output, b"to the output\n")
for name in sorted([*os.listdir(), "tree/again", "tree/closed", "tree/closed/inner"]):
    found = os.lstat(name)
    print(ascii(name), stat.filemode(found.st_mode), end=" ")
    if stat.S_ISREG(found.st_mode):
        with open(name, "rb") as file:
            print(found.st_size, found.st_nlink, found.st_blocks < 100, file.read(20), end="")
    print()
# A session moves the time of each file that a cell has changed by a nanosecond.
print(os.readlink("dangling"), os.stat("second").st_mtime_ns // 10)
os.chmod("tree/closed", 0o755)

for number in signal.SIGUSR1, signal.SIGHUP, signal.SIGUSR2:
    os.kill(os.getpid(), number)
main = threading.get_ident()
thread = threading.Thread(target=signal.pthread_kill, args=(main, signal.SIGUSR1))
thread.start()
thread.join()
time.sleep(0.01)
print(caught, signal.sigpending(), abs(time.time() - os.stat("log").st_mtime) < 600)
print(libc.sched_getcpu() in os.sched_getaffinity(0), __import__("fractions").Fraction(2, 4))
print(subprocess.check_output("echo $LEFT", shell=True))
