# A Ray cluster whose GPU workers scale from zero, its shared volume, and tuner's dashboard.
# It needs the Secret `tuner` and the two images. See docs/containers.md.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tuner-runs
spec:
  # Set storageClassName if the default class does not support ReadWriteMany.
  accessModes: [ReadWriteMany]
  resources:
    requests: {storage: 200Gi}
---
apiVersion: ray.io/v1
kind: RayCluster
metadata:
  name: tuner
spec:
  # KubeRay selects its probes by this version. It must match the images.
  rayVersion: "2.61.0"
  authOptions: {mode: token, secretName: tuner}
  enableInTreeAutoscaling: true
  autoscalerOptions: {version: v2, idleTimeoutSeconds: 120}
  headGroupSpec:
    # The head runs the driver and trains nothing.
    rayStartParams: {num-cpus: "0", num-gpus: "0", object-store-memory: "268435456"}
    template:
      spec:
        securityContext:
          runAsNonRoot: true
          fsGroup: 1000
          fsGroupChangePolicy: OnRootMismatch
        containers:
          - name: ray-head
            image: tuner:cpu
            env:
              - name: TUNER_DB
                valueFrom:
                  secretKeyRef: {name: tuner, key: database_url}
            ports:
              - {name: gcs-server, containerPort: 6379}
              - {name: dashboard, containerPort: 8265}
            resources:
              requests: {cpu: "2", memory: 8Gi}
              limits: {cpu: "2", memory: 8Gi}
            volumeMounts:
              - {name: runs, mountPath: /runs}
        volumes:
          - name: runs
            persistentVolumeClaim: {claimName: tuner-runs}
  workerGroupSpecs:
    - groupName: gpu
      # `replicas` is omitted so that applying this file again does not reset the autoscaler's count.
      minReplicas: 0
      maxReplicas: 8
      rayStartParams: {object-store-memory: "268435456"}
      template:
        spec:
          securityContext:
            runAsNonRoot: true
            fsGroup: 1000
            fsGroupChangePolicy: OnRootMismatch
          tolerations:
            - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
          containers:
            - name: ray-worker
              image: tuner:cuda
              resources:
                requests: {cpu: "4", memory: 16Gi, nvidia.com/gpu: 1}
                limits: {cpu: "4", memory: 16Gi, nvidia.com/gpu: 1}
              volumeMounts:
                - {name: runs, mountPath: /runs}
          volumes:
            - name: runs
              persistentVolumeClaim: {claimName: tuner-runs}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tuner-dashboard
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: tuner-dashboard}
  template:
    metadata:
      labels: {app.kubernetes.io/name: tuner-dashboard}
    spec:
      automountServiceAccountToken: false
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
      containers:
        - name: dashboard
          image: tuner:cpu
          # Add one --allow-host for each ingress name.
          command:
            - tuner
            - dashboard
            - --host=0.0.0.0
            - --port=8080
            - --allow-host=tuner-dashboard
            - --allow-host=tuner-dashboard.$(POD_NAMESPACE)
            - --allow-host=tuner-dashboard.$(POD_NAMESPACE).svc
            - --allow-host=tuner-dashboard.$(POD_NAMESPACE).svc.cluster.local
          env:
            - name: POD_NAMESPACE
              valueFrom:
                fieldRef: {fieldPath: metadata.namespace}
            - name: TUNER_DB
              valueFrom:
                secretKeyRef: {name: tuner, key: database_url}
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            tcpSocket: {port: http}
          resources:
            requests: {cpu: 250m, memory: 1Gi}
            limits: {memory: 2Gi}
          volumeMounts:
            - {name: runs, mountPath: /runs, readOnly: true}
      volumes:
        - name: runs
          persistentVolumeClaim: {claimName: tuner-runs}
---
apiVersion: v1
kind: Service
metadata:
  name: tuner-dashboard
spec:
  selector: {app.kubernetes.io/name: tuner-dashboard}
  ports:
    - {name: http, port: 8080, targetPort: http}
