# A cluster of one node, with no route to anything else. Its kubeconfig has two contexts: "admin", and the current
# one, "roundpen", which has only the rights of deploy/kubernetes.yaml.

CGROUPS+=(k8s.io)

fetch() {
    from_conda kubernetes-server kubernetes-client etcd cni-plugins runc
    from_debian forky containerd
    command -v nft >/dev/null || fail "The cluster needs nftables: apt-get install nftables"
}

# The API server listens only in the cluster's network.
enter() { nsenter --net --target "$ROUNDPEN_PLATFORM_PID" "$@"; }

start() {
    configure
    cp "$HERE/network_policies.py" .
    # The kubelet rewrites settings under vm and kernel. Never start it without the first line, which hands it copies.
    own '
        for d in vm kernel; do cp -r /proc/sys/$d /run 2>/dev/null || :; mount --bind /run/$d /proc/sys/$d; done
        mount --bind -o rw /proc/sys/net /proc/sys/net; mount -o remount,bind,rw /proc/sys/net
        for d in /var/lib /var/log /usr/libexec; do mount -t tmpfs none $d; done
        ip addr add 10.88.1.1 dev lo  # the node
        ip addr add 10.88.2.1 dev lo  # the service "kubernetes", as there is no kube-proxy
        etcd --data-dir /run/etcd --log-level error &
        containerd --config containerd.toml --log-level warn &
        kube-apiserver --etcd-servers http://127.0.0.1:2379 --cert-dir certs --secure-port 443 \
            --advertise-address 10.88.1.1 --service-cluster-ip-range 10.88.2.0/24 \
            --token-auth-file private/tokens --authorization-mode RBAC --service-account-issuer roundpen \
            --service-account-key-file private/sa.key --service-account-signing-key-file private/sa.key \
            --kubelet-preferred-address-types InternalIP &
        until [ -e api-is-up ]; do sleep .2; done
        python3 network_policies.py https://10.88.1.1 certs/apiserver.crt private/tokens &
        alone="--kubeconfig $KUBECONFIG --leader-elect=false --secure-port 0"
        kube-scheduler $alone &
        kube-controller-manager $alone --root-ca-file certs/apiserver.crt &
        kubelet --kubeconfig $KUBECONFIG --hostname-override node --node-ip 10.88.1.1 --fail-swap-on=false \
            --cgroups-per-qos=false --enforce-node-allocatable= --eviction-hard= --image-gc-high-threshold 100 \
            --resolv-conf='
    echo "PATH=\$PATH:$TOOLS/cf/bin" >>env  # for kubectl
    await test -S "/proc/$DAEMON/root/run/containerd/containerd.sock"
    save_images | load_images
    pause_image | load_images
    await enter kubectl get --raw /readyz
    touch api-is-up
    await enter kubectl wait --for condition=Ready node/node
    enter kubectl apply --filename "$HERE/../../deploy/kubernetes.yaml" >/dev/null
    await enter kubectl get serviceaccount default --namespace roundpen
    {
        kubectl config set-credentials roundpen --token "$(enter kubectl create token roundpen -n roundpen --duration 24h)"
        kubectl config set-context roundpen --cluster test --user roundpen --namespace roundpen
        kubectl config use-context roundpen
    } >/dev/null
}

load_images() { nsenter --mount --target $DAEMON ctr --namespace k8s.io images import - >/dev/null; }

# The image of the process that holds a pod's namespaces.
pause_image() {
    local image=$CGROUP:pause
    printf 'FROM roundpen-base:local\nENTRYPOINT ["/bin/sleep", "infinity"]' |
        DOCKER_BUILDKIT=0 machine_docker build --quiet --tag $image - >>log 2>&1
    machine_docker save $image
    machine_docker rmi $image >>log
}

configure() {
    local token
    token=$(openssl rand -hex 16)
    mkdir -m 700 private cni
    openssl genrsa -out private/sa.key
    echo "$token,admin,1,system:masters" >private/tokens
    share "KUBECONFIG=$W/private/kubeconfig" "KUBECACHEDIR=$W/private/cache"
    cat >"$KUBECONFIG" <<END
apiVersion: v1
kind: Config
clusters: [{name: test, cluster: {server: "https://10.88.1.1", certificate-authority: "$W/certs/apiserver.crt"}}]
users: [{name: admin, user: {token: "$token"}}]
contexts: [{name: admin, context: {cluster: test, user: admin}}]
current-context: admin
END
    cat >cni/pods.conflist <<END
{"cniVersion": "0.4.0", "name": "pods", "plugins": [
  {"type": "ptp", "ipam": {"type": "host-local", "subnet": "10.88.0.0/24", "routes": [{"dst": "0.0.0.0/0"}]}}]}
END
    cat >containerd.toml <<END
version = 3
root = "$W/containerd"
[plugins]
"io.containerd.internal.v1.opt".path = "$W/opt"
"io.containerd.cri.v1.images".pinned_images.sandbox = "docker.io/library/$CGROUP:pause"
"io.containerd.cri.v1.runtime" = {restrict_oom_score_adj = true, cni = {bin_dirs = ["$TOOLS/cf/lib/cni"], conf_dir = "$W/cni"}}
END
}
