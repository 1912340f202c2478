# Nodes for Kubernetes. Set the image and the server's address, and make the secret:
#   kubectl create secret generic fanfold-node --from-literal=ANTHROPIC_API_KEY=... --from-literal=TEMPORAL_API_KEY=...
#   kubectl create secret generic fanfold-ssh --from-file=id_ed25519 --from-file=known_hosts
# It is a StatefulSet so that a pod which dies finds its trees again, and pushes the work left in them.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: fanfold-node
spec:
  serviceName: fanfold-node
  replicas: 10
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: fanfold-node}
  template:
    metadata:
      labels: {app: fanfold-node}
    spec:
      automountServiceAccountToken: false
      terminationGracePeriodSeconds: 1900  # Longer than --drain, for the last push.
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: node
          image: fanfold-node
          args: [--cluster, "temporal-frontend:7233", --name, "$(POD)", -j, "8", --drain, "1800"]
          env:
            - name: POD
              valueFrom:
                fieldRef: {fieldPath: metadata.name}
          envFrom:
            - secretRef: {name: fanfold-node}
          securityContext:
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          resources:
            requests: {cpu: "4", memory: 8Gi}
            limits: {memory: 16Gi}
          volumeMounts:
            - {name: state, mountPath: /home/fanfold/state}
            - {name: ssh, mountPath: /home/fanfold/.ssh, readOnly: true}
      volumes:
        - name: ssh
          secret: {secretName: fanfold-ssh, defaultMode: 0440}
  volumeClaimTemplates:
    - metadata: {name: state}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 50Gi}
