//! Serializes socket addresses with their scope ID. serde's own form drops it, and with it the
//! interface of a link-local address. `Address` and `Arrival` use this.

use std::net::{SocketAddr, SocketAddrV6};

use serde::{Deserialize, Deserializer, Serialize, Serializer};

#[derive(Serialize, Deserialize)]
struct Scoped(#[serde(with = "self")] SocketAddr);

pub fn serialize<S: Serializer>(address: &SocketAddr, to: S) -> Result<S::Ok, S::Error> {
    (address, if let SocketAddr::V6(address) = address { address.scope_id() } else { 0 })
        .serialize(to)
}

pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<SocketAddr, D::Error> {
    Ok(match Deserialize::deserialize(from)? {
        (SocketAddr::V6(address), scope) => {
            SocketAddrV6::new(*address.ip(), address.port(), 0, scope).into()
        }
        (address, _) => address,
    })
}

pub mod pair {
    use super::*;

    type Pair = Option<[SocketAddr; 2]>;

    pub fn serialize<S: Serializer>(pair: &Pair, to: S) -> Result<S::Ok, S::Error> {
        pair.map(|pair| pair.map(Scoped)).serialize(to)
    }

    pub fn deserialize<'de, D: Deserializer<'de>>(from: D) -> Result<Pair, D::Error> {
        Ok(Option::<[Scoped; 2]>::deserialize(from)?.map(|pair| pair.map(|scoped| scoped.0)))
    }
}
