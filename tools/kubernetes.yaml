# Train on Kubernetes: an indexed Job with a pod for each host, and a headless Service through which they meet.
# Set the image, the config, the output, the devices and the number of hosts (three places), then `kubectl apply -f`.
# When a pod is lost the others stop too, and their replacements resume from the newest checkpoint.
# It needs Kubernetes 1.29 or later.
apiVersion: v1
kind: Service
metadata:
  name: jaxrl-llm
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: jaxrl-llm
---
apiVersion: batch/v1
kind: Job
metadata:
  name: jaxrl-llm
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  # One failure ends the pod of every host, so failures are counted for each host and not over the whole job.
  backoffLimitPerIndex: 20
  maxFailedIndexes: 0  # the others cannot go on without a host
  podFailurePolicy:
    rules:
      - action: Ignore  # the pod that was preempted, evicted or drained
        onPodConditions:
          - type: DisruptionTarget
      - action: Ignore  # the other pods, which save with it and then exit as if they had had its SIGTERM
        onExitCodes:
          containerName: train
          operator: In
          values: [143]
  podReplacementPolicy: Failed  # never two pods for one index
  template:
    spec:
      subdomain: jaxrl-llm
      restartPolicy: Never
      terminationGracePeriodSeconds: 600  # for the rest of a step, and a checkpoint
      containers:
        - name: train
          image: YOUR_IMAGE  # with jaxrl-llm[cuda] or jaxrl-llm[tpu], the config and its data
          command: [jaxrl-llm, train]
          args:
            - gsm8k
            - output=gs://YOUR_BUCKET/runs/gsm8k
            - distributed.coordinator=jaxrl-llm-0.jaxrl-llm:8476
            - distributed.processes=2
            - distributed.process=$(INDEX)
            - distributed.start_timeout=3600  # a lost node must be replaced, and its pod must pull the image
          env:
            - name: INDEX
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          resources:
            limits:
              nvidia.com/gpu: 8  # or google.com/tpu: 4, with your slice's node selectors
