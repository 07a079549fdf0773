//! Rank 0 hands NCCL's id to every other rank, in one small TCP exchange with each.
//!
//! A rank sends [`REQUEST`], a hash of the job's id, the number of ranks and its own rank. Rank 0 answers with
//! [`REPLY`] and the id. It closes any other connection without an answer.

use super::RankEnv;
use super::rank_env::{name_ranks, stable_hash};
use crate::Result;
use crate::cuda::nccl::UniqueId;
use crate::error::error;
use std::collections::{BTreeSet, VecDeque};
use std::io::{self, Read, Write};
use std::net::{Ipv4Addr, Ipv6Addr, SocketAddr, TcpListener, TcpStream, ToSocketAddrs};
use std::time::{Duration, Instant};

const REQUEST: [u8; 8] = *b"wweave?1";
const REPLY: [u8; 8] = *b"wweave!1";
const REQUEST_BYTES: usize = 24;
/// The most connections that may be waiting to send their request. One more closes the oldest, and a rank that loses
/// its connection tries again.
const MAX_PENDING: usize = 256;

/// The bytes of a request that are the same for all ranks of a job. The rank's number follows them.
fn request_header(rank_env: &RankEnv) -> Vec<u8> {
    let job = stable_hash(&rank_env.job_id).to_le_bytes();
    [&REQUEST[..], &job, &(rank_env.world as u32).to_le_bytes()].concat()
}

/// Rank 0's end.
pub(super) struct IdServer {
    listener: TcpListener,
    pub port: u16,
}

impl IdServer {
    /// Listens at `host:port`, or with no address on a free loopback port.
    ///
    /// It listens on all interfaces unless the host is a loopback address itself, since a host's name often resolves
    /// to one address there and to another on the other hosts.
    pub fn bind(address: Option<&str>) -> Result<Self> {
        let address = address.unwrap_or("127.0.0.1:0");
        let bind = || {
            let listener = match address.parse::<SocketAddr>() {
                Ok(literal) if literal.ip().is_loopback() => TcpListener::bind(literal)?,
                _ => {
                    let port =
                        address.rsplit(':').next().unwrap_or_default().parse().map_err(io::Error::other)?;
                    // The first takes IPv4 connections too, and the second is for hosts without IPv6.
                    let everywhere: [SocketAddr; 2] =
                        [(Ipv6Addr::UNSPECIFIED, port).into(), (Ipv4Addr::UNSPECIFIED, port).into()];
                    TcpListener::bind(&everywhere[..])?
                }
            };
            listener.set_nonblocking(true)?;
            io::Result::Ok(Self { port: listener.local_addr()?.port(), listener })
        };
        bind().map_err(|cause| error!(Failed, "the other ranks cannot be awaited at {address}: {cause}"))
    }

    /// Answers until every other rank has the id, and then closes.
    pub fn serve(self, rank_env: &RankEnv, id: &UniqueId, timeout: Duration) -> Result<()> {
        let header = request_header(rank_env);
        let reply = [&REPLY[..], &id.0].concat();
        let mut missing: BTreeSet<usize> = (1..rank_env.world).collect();
        let mut pending = VecDeque::new();
        let start = Instant::now();
        while !missing.is_empty() {
            if start.elapsed() > timeout {
                return Err(error!(Timeout, "waited {timeout:?} at start for {}", name_ranks(missing)));
            }
            let arrived = self.listener.incoming().take(MAX_PENDING).map_while(io::Result::ok);
            pending.extend(arrived.filter(|stream| stream.set_nonblocking(true).is_ok()));
            pending.retain_mut(|stream| {
                let request = match read_request(stream) {
                    Ok(request) => request,
                    Err(cause) => return cause.kind() == io::ErrorKind::WouldBlock,
                };
                let rank = request.strip_prefix(&header[..]).and_then(|rank| rank.try_into().ok());
                if let Some(rank) = rank.map(|bytes| u32::from_le_bytes(bytes) as usize)
                    && (1..rank_env.world).contains(&rank)
                    && stream.write_all(&reply).is_ok()
                {
                    missing.remove(&rank);
                }
                false
            });
            pending.drain(..pending.len().saturating_sub(MAX_PENDING));
            std::thread::sleep(Duration::from_millis(2));
        }
        Ok(())
    }
}

/// Takes a whole request from a connection, or fails with `WouldBlock` while the rest of one may still come.
fn read_request(stream: &mut TcpStream) -> io::Result<[u8; REQUEST_BYTES]> {
    let mut request = [0; REQUEST_BYTES];
    match stream.peek(&mut request)? {
        0 => Err(io::ErrorKind::UnexpectedEof.into()),
        REQUEST_BYTES => stream.read_exact(&mut request).map(|()| request),
        _ => Err(io::ErrorKind::WouldBlock.into()),
    }
}

/// Asks rank 0 for the id. It tries until the timeout, because rank 0 may start later than this rank.
pub(super) fn fetch_id(rank_env: &RankEnv, address: &str, timeout: Duration) -> Result<UniqueId> {
    let request = [request_header(rank_env), (rank_env.rank as u32).to_le_bytes().into()].concat();
    let start = Instant::now();
    let time_left = || timeout.saturating_sub(start.elapsed()).max(Duration::from_millis(100));
    let ask = |address: SocketAddr| {
        // An address that drops packets must leave time for the host's other addresses.
        let mut stream = TcpStream::connect_timeout(&address, time_left().min(Duration::from_secs(5)))?;
        stream.set_read_timeout(Some(time_left()))?;
        let mut reply = [0; REPLY.len() + size_of::<UniqueId>()];
        let answered = stream.write_all(&request).and_then(|()| stream.read_exact(&mut reply));
        let id = answered.ok().and_then(|()| reply.strip_prefix(&REPLY)?.try_into().ok());
        id.map(UniqueId)
            .ok_or_else(|| io::Error::other("what listens there did not answer as this job's rank 0"))
    };
    let ask_each_address = || {
        let none = Err(io::Error::other("the host has no address"));
        address.to_socket_addrs()?.fold(none, |answer, address| answer.or_else(|_| ask(address)))
    };
    let mut pause = Duration::from_millis(5);
    loop {
        match ask_each_address() {
            Ok(id) => return Ok(id),
            Err(cause) if start.elapsed() > timeout => {
                return Err(error!(Timeout, "waited {timeout:?} at start for rank 0 at {address}: {cause}"));
            }
            Err(_) => std::thread::sleep(pause),
        }
        pause = (2 * pause).min(Duration::from_millis(250));
    }
}
