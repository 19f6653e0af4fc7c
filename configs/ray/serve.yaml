# The service on a running Ray whose nodes have stepwise-prm[serve]: serve deploy configs/ray/serve.yaml
# PRM_API_KEY and PRM_ADMIN_KEY are read from the environment that Ray was started in.
proxy_location: HeadOnly
http_options:
  host: 127.0.0.1 # any other address needs PRM_API_KEY, or `public: true` below
  port: 8000
applications:
  - name: prm
    route_prefix: /
    import_path: prm_serve.app:deploy
    args: # `model`, and any of the `serve` settings but host, port, cluster and name
      model: Qwen/Qwen2.5-Math-PRM-7B # or a folder that every node sees
      replicas: 1
      autoscale: {max_replicas: 4}
      gpus: 1
      # policy: http://my-vllm:8000/v1 # adds /v1/chat/completions; `search` and `sampling` go here too
      # keys: {ann: ANN_KEY} # each user's name, and the variable that holds their key
