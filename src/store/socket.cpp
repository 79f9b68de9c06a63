#include "store/socket.h"

#include <poll.h>
#include <sys/socket.h>
#include <sys/stat.h>
#include <sys/un.h>

#include <algorithm>
#include <array>

#include "base/error.h"
#include "base/text.h"

namespace shardkeep {
namespace {

constexpr int kFlags = SOCK_NONBLOCK | SOCK_CLOEXEC;

Descriptor new_socket(const std::string& address) {
  const auto no_fork = hold_off_forks();
  Descriptor fd = Descriptor::uninherited(::socket(AF_UNIX, SOCK_STREAM | kFlags, 0));
  if (!fd) fail_errno("make the socket", address);
  return fd;
}

// Calls bind or connect.
template <typename Call>
bool at_address(const Call& call, const Descriptor& fd, const std::string& address) {
  sockaddr_un name{AF_UNIX, {}};
  address.copy(name.sun_path, sizeof(name.sun_path) - 1);
  return call(fd.get(), reinterpret_cast<const sockaddr*>(&name), sizeof(name)) == 0;
}

// The peer's process, if it is this user's.
std::optional<int> trusted_peer(const Descriptor& fd) {
  ucred peer{};
  socklen_t size = sizeof(peer);
  const bool known = ::getsockopt(fd.get(), SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0;
  return known && peer.uid == ::geteuid() ? std::optional(peer.pid) : std::nullopt;
}

void send_poke(const Descriptor& fd) { ::send(fd.get(), "!", 1, MSG_NOSIGNAL); }

// Reads the pokes that have come. Returns whether the peer has gone.
bool drain(const Descriptor& fd) {
  std::array<char, 256> pokes{};
  const ssize_t count = ::recv(fd.get(), pokes.data(), pokes.size(), 0);
  return count == 0 || (count < 0 && errno != EAGAIN && errno != EINTR);
}

}  // namespace

std::optional<Connection> Connection::to(const std::string& address) {
  Descriptor fd = new_socket(address);
  if (!at_address(::connect, fd, address)) return std::nullopt;
  const auto process = trusted_peer(fd);
  if (!process) fail(Fault::kIo, "a process of another user listens at {}", quote(address));
  return Connection(std::move(fd), *process);
}

void Connection::poke() const { send_poke(fd_); }

bool Connection::await_end(Seconds silence) const {
  constexpr std::chrono::milliseconds kLook(250);
  pollfd event{fd_.get(), POLLIN, 0};
  for (Seconds silent(0); !drain(fd_);) {
    if (silent >= silence) return false;
    const int count = ::poll(&event, 1, kLook.count());
    if (count >= 0) silent = count == 0 ? Seconds(silent + kLook) : Seconds(0);
  }
  return true;
}

void Connection::hang_up() const { ::shutdown(fd_.get(), SHUT_RDWR); }

Listener::Listener(const std::string& address) : fd_(new_socket(address)) {
  ::unlink(address.c_str());
  ::fchmod(fd_.get(), S_IRUSR | S_IWUSR);  // On Linux, the mode that bind gives the file.
  if (!at_address(::bind, fd_, address) || ::chmod(address.c_str(), S_IRUSR | S_IWUSR) != 0 ||
      ::listen(fd_.get(), SOMAXCONN) != 0) {
    fail_errno("listen at", address);
  }
}

void Listener::poke_peers() const { std::ranges::for_each(peers_, send_poke); }

void Listener::wait(Seconds most) {
  std::vector<pollfd> events = {{fd_.get(), POLLIN, 0}};
  for (const Descriptor& peer : peers_) events.push_back({peer.get(), POLLIN, 0});
  ::poll(events.data(), events.size(), static_cast<int>(most.count() * 1000));
  while (Descriptor peer = Descriptor(::accept4(fd_.get(), nullptr, nullptr, kFlags))) {
    if (trusted_peer(peer)) peers_.push_back(std::move(peer));
  }
  std::erase_if(peers_, drain);
}

}  // namespace shardkeep
