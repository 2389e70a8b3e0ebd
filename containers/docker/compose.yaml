# The test cluster, unprivileged. ./cluster sets the variables and fills $CLUSTER_DIR.
# Addresses are fixed, because an engine that may not use iptables resolves no names.
x-host: &host
  image: dunscaith-cluster:${RELEASE}
  pull_policy: never
  stop_signal: SIGKILL
  environment: [HPC_UID, CLUSTER_DIR]
  tmpfs: ["/run:exec"]
  volumes:
    - ${CLUSTER_DIR}/slurm:/etc/cluster:ro
    # Not extra_hosts, which the engine deletes when a network is disconnected.
    - ${CLUSTER_DIR}/hosts:/etc/hosts:ro
    - ${CLUSTER_DIR}/log:/var/log/slurm
    # At the same path as outside, so that a test can read what a job writes.
    - ${CLUSTER_DIR}/shared:${CLUSTER_DIR}/shared

services:
  mariadb:
    <<: *host
    hostname: mariadb
    command: [mariadb]
    profiles: [accounting]
    networks: {cluster: {ipv4_address: "${NET}.22"}}
  slurmdbd:
    <<: *host
    hostname: slurmdbd
    command: [slurmdbd]
    profiles: [accounting]
    networks: {cluster: {ipv4_address: "${NET}.21"}}
  slurmctld:
    <<: *host
    hostname: slurmctld
    command: [slurmctld]
    networks: {cluster: {ipv4_address: "${NET}.20"}}
  login:
    <<: *host
    hostname: login
    command: [cron]
    networks: {cluster: {ipv4_address: "${NET}.10"}}
  n1:
    <<: *host
    hostname: n1
    command: [slurmd]
    networks: {cluster: {ipv4_address: "${NET}.11"}}
  n2:
    <<: *host
    hostname: n2
    command: [slurmd]
    networks: {cluster: {ipv4_address: "${NET}.12"}}
  n3:
    <<: *host
    hostname: n3
    command: [slurmd]
    networks: {cluster: {ipv4_address: "${NET}.13"}}

networks:
  cluster:
    internal: true
    ipam:
      config: [{subnet: "${NET}.0/24"}]
