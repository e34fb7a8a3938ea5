#!/usr/bin/env bash
#
# Submits a run to a GKE cluster as a plain JobSet, which restarts it after a pre-emption.
#
#   --name=NAME             Of the JobSet. Required.
#   --image=IMAGE           Built from launch/Dockerfile, and pushed. Required.
#   --accelerator=LABEL     The nodes' gke-tpu-accelerator, such as tpu-v6e-slice. Required.
#   --topology=GRID         Of one slice's chips, such as 4x4. Required.
#   --chips_per_host=4      Of a node.
#   --num_slices=1          Slices to train on, each a node pool.
#   --bucket=NAME           Mount this bucket at /bucket, read-only, for the data.
#   --secret=NAME           A Kubernetes secret whose keys, such as HF_TOKEN, become variables.
#   --service_account=NAME  The pods' Kubernetes account, which must reach the buckets.
#   --extra=FLAG            For `kubectl create`. Repeatable.

source "$(dirname "$0")/common.sh"
name='' image='' accelerator='' topology='' chips_per_host=4 num_slices=1 bucket='' secret=''
service_account=default
parse_options "name image accelerator topology chips_per_host num_slices bucket secret service_account extra" "$@"
need name image accelerator topology
need_count 1 chips_per_host num_slices
need_command kubectl
for option in name image accelerator bucket secret service_account; do
  [[ ${!option} =~ ^[A-Za-z0-9._/:@-]*$ ]] || die "--$option holds a character that no name can."
done
[[ $topology =~ ^[1-9][0-9]{0,2}(x[1-9][0-9]{0,2}){1,2}$ ]] || die "Write --topology as 4x4 or 2x2x4."
chips=$((${topology//x/*}))
((chips % chips_per_host == 0)) || die "--chips_per_host must divide the slice's $chips chip(s)."
[[ ! $HF_TOKEN || $secret ]] || say "HF_TOKEN is not sent. Put it in a secret, and pass --secret."

# Exit code 1 is a mistake, which fails the set. Any other failure restarts all its pods.
manifest="apiVersion: jobset.x-k8s.io/v1alpha2
kind: JobSet
metadata:
  name: '$name'
  annotations:
    alpha.jobset.sigs.k8s.io/exclusive-topology: cloud.google.com/gke-nodepool
spec:
  failurePolicy:
    maxRestarts: $max_restarts
    rules:
      - {action: FailJobSet, onJobFailureReasons: [PodFailurePolicy]}
  replicatedJobs:
    - name: slice
      replicas: $num_slices
      template:
        spec:
          parallelism: $((chips / chips_per_host))
          completions: $((chips / chips_per_host))
          backoffLimit: 0
          podFailurePolicy:
            rules:
              - {action: FailJob, onExitCodes: {containerName: catto, operator: In, values: [1]}}
          template:
            metadata:
              annotations: {${bucket:+gke-gcsfuse/volumes: \"true\"}}
            spec:
              restartPolicy: Never
              serviceAccountName: '$service_account'
              terminationGracePeriodSeconds: $grace_seconds
              nodeSelector:
                cloud.google.com/gke-tpu-accelerator: '$accelerator'
                cloud.google.com/gke-tpu-topology: '$topology'
              containers:
                - name: catto
                  image: '$image'
                  command: [bash, launch/remote_train.sh, '$(encode_flags)']
                  resources: {limits: {google.com/tpu: $chips_per_host}}"
[[ ! $secret ]] || manifest+="
                  envFrom: [{secretRef: {name: '$secret'}}]"
[[ ! $bucket ]] || manifest+="
                  volumeMounts: [{name: bucket, mountPath: /bucket, readOnly: true}]
              volumes:
                - name: bucket
                  csi:
                    driver: gcsfuse.csi.storage.gke.io
                    readOnly: true
                    volumeAttributes: {bucketName: '$bucket', mountOptions: implicit-dirs}"

[[ ! $dry_run ]] || echo "$manifest"
run kubectl create "${extra[@]}" -f - <<<"$manifest"
