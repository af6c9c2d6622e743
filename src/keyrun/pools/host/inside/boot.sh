# As root in a microVM: does what the image's packages would have done when installed, starts Docker, and drops to the
# runner's user.
own=/workspace/_keyrun
cp $own/passwd /etc/passwd
echo 'docker:x:999:task' >>/etc/group
busybox hostname task
chmod 1777 /tmp
rm -rf /var/run && ln -s /run /var/run
mkdir -p /etc/ssl/certs /usr/lib/ssl /var/log
if [ ! -s /etc/ssl/certs/ca-certificates.crt ]; then
  cp $own/certificates /etc/ssl/certs/ca-certificates.crt
  ln -sf /etc/ssl/certs/ca-certificates.crt /usr/lib/ssl/cert.pem
fi
compgen -G '/usr/lib/*/libicuuc.so*' >/dev/null || export DOTNET_SYSTEM_GLOBALIZATION_INVARIANT=1

if [ -x /usr/bin/sudo ]; then
  chmod 4755 /usr/bin/sudo
  printf 'Defaults !env_reset\ntask ALL=(ALL:ALL) NOPASSWD: ALL\nroot ALL=(ALL:ALL) ALL\n' >/etc/sudoers
  chmod 440 /etc/sudoers
  printf '%s required pam_permit.so\n' auth account session | tee /etc/pam.d/other >/etc/pam.d/sudo
fi

if command -v dockerd >/dev/null; then
  for name in iptables ip6tables; do ln -sf xtables-nft-multi /usr/sbin/$name; done
  containerd >/var/log/containerd.log 2>&1 &
  until [ -S /run/containerd/containerd.sock ] || ! kill -0 $!; do sleep 0.2; done
  dockerd --containerd /run/containerd/containerd.sock >/var/log/docker.log 2>&1 &
  # It listens long before it answers, and a step that comes sooner only waits.
  until [ -S /run/docker.sock ] || ! kill -0 $!; do sleep 0.2; done
fi

exec chroot --userspec=1000:1000 --groups=999 / bash $own/run.sh
