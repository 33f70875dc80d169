"""The folder that keeps history and reports. Its format, version 1, is a promise to users.

Every release opens every earlier version, and refuses a later one without changing it. New metrics and
fields do not raise the version, and a release ignores those that it does not know.

store.json                          gpu_rightsizer_store (the version), sources, api_servers and
                                    retention_seconds.
history/NAMESPACE/DATE.parquet      One UTC day. A name that Kubernetes would not allow is _ and a digest.
reports/TIME-SOURCE-DIGEST.json.gz  What `-o json` prints. Beside it, .totals.json.gz has the totals alone.
plans/, backtests/, diagnoses/      Likewise, each with its own schema_version.
passes/                             Likewise. The latest also has when each node and size last changed.
hubs/stops.json                     Our last stop of each JupyterHub server, whose pod keeps no journal.
regressions/NAMESPACE.json          The sizes that did harm, for 90 days.
ledger/NAMESPACE.json, _nodes.json  The ledger, in format 1. No retention removes it.
notices/sent.json, receipt-*.json   What `notify` has delivered.
shards/END-DIGEST/I-of-N.json.gz    The parts of one run, kept for two days.
damaged/                            Files that were set aside. They may be deleted.

A day has one row for each series, with these columns:

pod, container, image  Whose it is. The image is empty on a device's series.
device                 The GPU or MIG slice as JSON; empty on a container's series.
metric                 A name from `models.usage.buckets.Metric`, with its unit.
values                 96 doubles, for the buckets that end at 00:15, 00:30 ... 24:00. NaN is a gap.

Its metadata has these keys:

gpu-rightsizer           JSON: format, namespace, day (since 1970), states (a letter for each bucket, as
                         in `days`), seconds (how much of each bucket was read), findings, queries, and
                         digests of the source and of the series' names.
gpu-rightsizer.records   Base64 of zlib of JSON rows: pod, container, whether the API server showed it, as
                         of when, and its PodRecord as JSON. No arguments or variables are stored.
gpu-rightsizer.checksum  crc32= and eight hex digits: the CRC-32 of the file with those digits as zeros.
"""
