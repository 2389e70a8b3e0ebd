# One image for every host of the test cluster. ./build supplies the wheels.
ARG RELEASE=bookworm
ARG BASE=debian

# Every release gets Debian 12's Python, so that only Slurm differs and one PyTorch serves all.
FROM ${BASE}:bookworm AS python
RUN apt-get update -qq && apt-get install -qq --no-install-recommends python3-venv libmariadb3
COPY wheels /wheels
RUN python3.11 -m venv /opt/venv && /opt/venv/bin/pip install -q --no-index --no-deps /wheels/*.whl \
    && mkdir /opt/mariadb && cp /usr/lib/*/libmariadb.so.3 /opt/mariadb

FROM ${BASE}:${RELEASE}
RUN apt-get update -qq && DEBIAN_FRONTEND=noninteractive apt-get install -qq \
      --no-install-recommends slurmctld slurmd slurmdbd slurm-client munge mariadb-server-core \
      mariadb-client-core cron procps libexpat1 libffi8 \
    && rm -rf /var/lib/apt/lists /etc/cron.d/* && : >/etc/crontab \
    && printf '%s required pam_permit.so\n' auth account session >/etc/pam.d/cron
COPY --from=python /usr/bin/python3.11 /usr/bin/
COPY --from=python /usr/lib/python3.11 /usr/lib/python3.11
COPY --from=python /opt /opt
COPY checkout /checkout
RUN /opt/venv/bin/pip install -q --no-index --no-deps /checkout/*.whl
COPY boot host /usr/local/sbin/
ENTRYPOINT ["host"]
