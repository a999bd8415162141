# The sandbox image with fonts and the `data` profile, for hosts without a network. `build` makes it.
ARG BASE=emberd-sandbox:latest

FROM ${BASE} AS fonts
USER 0
COPY fonts /usr/share/fonts
COPY matplotlibrc /etc/matplotlibrc
# Sandboxes get none of an image's variables but PATH, so Python itself names the settings file.
RUN packages=$(python3 -c 'import site; print(site.getsitepackages()[0])') && mkdir -p "$packages" \
    && echo 'import os; os.environ.setdefault("MATPLOTLIBRC", "/etc/matplotlibrc")' >"$packages/matplotlibrc.pth"
# An environment holds matplotlib's list of fonts, and is shared by Pythons that have the same path.
RUN mkdir -p /opt/data/bin && ln -s "$(command -v python3)" /opt/data/bin/python3
ENV PATH=/opt/data/bin:${PATH:-/usr/local/bin:/usr/bin:/bin}
USER 65534:65534

FROM fonts
COPY environments.tar /usr/share/emberd/
CMD ["cat", "/usr/share/emberd/environments.tar"]
