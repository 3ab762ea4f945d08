# Settings of edged. Every value below is the default, so any line may be left out.
# Check a change with `edged --check-config`, and apply it with `systemctl reload edged`.
#
# Sizes: 512MiB, 2G, 2 GiB and 2048MB all count in powers of 1024. Times: 500ms, 30s, 10m, 2h.

# Order of preference. After tensorrt, any onnxruntime provider may stand here; each model falls back on
# the first that works and agrees with the CPU. Leave tensorrt out to build nothing. Needs a restart.
providers: [tensorrt, cuda, cpu]

# debug, info, warning or error.
log_level: info

build:
  # Ceiling for one job: preparing, building or checking a model. A build that needs more is split.
  # auto: what the board has free when the job starts, less min_available.
  memory_limit: auto
  # Builds wait, and jobs are stopped, when the board has less free than this.
  # auto: 8% of its memory, from 128MiB to 1GiB.
  min_available: auto
  # A job that shows no progress for this long is stopped. Time spent waiting for a CPU does not count.
  stall_timeout: 15m
  # TensorRT's, from 0 (quickest build) to 5 (longest search for fast kernels).
  optimization_level: 3

cache:
  # The least recently used entries go first, never those of a loaded model.
  max_size: 10GiB

runtime:
  # CPU threads of one model. auto: the cores that edged may use. Needs a restart.
  threads: auto
  # The longest that a request may wait and run. A client may ask for less.
  request_timeout: 60s
  # Plugin providers that are not installed as Python packages, such as {acme: /opt/acme/libacme_ep.so}.
  # Needs a restart.
  provider_libraries: {}

metrics:
  # HOST:PORT or off. Serves /metrics and health only. If the port is taken, edged warns and goes on.
  listen: 127.0.0.1:9717

http:
  # HOST:PORT or off. Serves inference and metadata, never management. It has no authentication.
  listen: off
  # Host names that clients may use, beside localhost, this machine's name and IP addresses.
  hosts: []

access:
  # Who may load, unload and change things: user names, "@group", or "*" for all who can open the socket.
  # root and edged's own user always may. Anyone who can open the socket may infer.
  managers: ["*"]

limits:
  # A model with its external data and samples, or a bundle.
  upload: 16GiB
  # The inputs of one request.
  request: 512MiB
  # Nodes in a graph, and depth of If, Loop and Scan within each other.
  nodes: 200000
  nesting: 16
  # Open connections: to each HTTP listener, and to each runner.
  connections: 512
  # Requests that wait for one model. Beyond that, clients are told at once that it is busy.
  queue: 128

# Models to keep loaded. edged reads these files itself, as its own user, at each start and reload.
# A model that is taken out of this list is unloaded.
models:
#  detector:
#    path: /opt/models/detector.onnx
#    shapes: {images: "1x3x320x320,1x3x640x640,1x3x1280x1280"}
#    samples: [/opt/models/street.npz]
#    precision: auto     # auto, fp16 or fp32
#    require: off        # tensorrt or cuda: be not ready, rather than slow
#    isolate: false      # a runner process of its own
#    max_batch: off      # join waiting requests into batches of up to this many rows
#    idle_unload: off    # leave memory after this long without a request
