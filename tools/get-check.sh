#!/bin/sh
# Prints the CHECK_ROOT to build with: nothing if the system has Check, or else the given folder,
# into which it unpacks Debian's packages. It needs no root, and changes nothing outside the folder.
# A second argument names another architecture, as Debian does.
set -eu

if [ $# = 1 ] && echo '#include <check.h>' | "${CC:-cc}" -E - >/dev/null 2>&1; then exit 0; fi

mkdir -p "$1"
cd "$1"
if [ ! -e unpacked ]; then
  if ! command -v apt-get >/dev/null; then
    echo "Check is missing. Install it (check-devel, or check), or pass CHECK_ROOT to make." >&2
    exit 1
  fi
  mkdir -p lists/partial cache
  architecture=${2:-$(dpkg --print-architecture)}
  # Ubuntu keeps the packages of architectures other than x86 on a server of their own.
  sources=""
  # shellcheck source=/dev/null
  . /etc/os-release
  if [ "$ID" = ubuntu ] && [ "$architecture" != amd64 ]; then
    echo "deb [signed-by=/usr/share/keyrings/ubuntu-archive-keyring.gpg]" \
      "http://ports.ubuntu.com/ubuntu-ports $VERSION_CODENAME main universe" >ports.list
    sources=$PWD/ports.list
  fi
  apt() {
    apt-get -qq -o Dir::State::Lists="$PWD/lists" -o Dir::Cache="$PWD/cache" \
      ${sources:+-o "Dir::Etc::SourceList=$sources" -o Dir::Etc::SourceParts=-} \
      -o APT::Architecture="$architecture" -o APT::Architectures="$architecture" "$@" >&2
  }
  apt update
  apt download check libsubunit-dev
  for package in *.deb; do dpkg -x "$package" .; done
  rm -rf lists cache ./*.deb
  touch unpacked
fi
pwd
