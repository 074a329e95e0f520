-- The limits on a rows run's calls, on Redis's own clock. ARGV: operation, run, holder, then its arguments.
--
--   ef:<run>:shares    hash   holder -> [calls that it may have in flight, its demand, deadline in ms]
--   ef:<run>:paused    flag   lasts as long as a server's Retry-After
--   ef:<run>:turn      text   when the next call may start, in microseconds

local operation, run, holder = ARGV[1], ARGV[2], ARGV[3]
local function get_key(name) return 'ef:' .. run .. ':' .. name end
local shares = get_key('shares')
local clock = redis.call('TIME')
local micros = clock[1] * 1000000 + clock[2]
local now = math.floor(micros / 1000)

local operations = {}

-- Returns the holder's new share, and how long every call must wait in ms.
-- A reduced share stays reserved until the holder's next call, since those calls may be in flight.
function operations.share(total, demand, held, pause_ms, duration_ms)
  local other_shares, other_demand, holders = 0, 0, 1
  local fields = redis.call('HGETALL', shares)
  for index = 1, #fields, 2 do
    local other = cjson.decode(fields[index + 1])
    if other[3] < now then
      redis.call('HDEL', shares, fields[index])
    elseif fields[index] ~= holder then
      other_shares, other_demand = other_shares + other[1], other_demand + other[2]
      if other[2] > 0 then holders = holders + 1 end
    end
  end
  local fair_share = math.max(math.ceil(total / holders), total - other_demand)
  local share = math.max(0, math.min(demand, fair_share, total - other_shares))
  redis.call('HSET', shares, holder, cjson.encode({math.max(share, held), demand, now + duration_ms}))
  redis.call('PEXPIRE', shares, duration_ms)
  if pause_ms > math.max(0, redis.call('PTTL', get_key('paused'))) then redis.call('SET', get_key('paused'), 1, 'PX', pause_ms) end
  return {share, redis.call('PTTL', get_key('paused'))}
end

function operations.leave()
  return redis.call('HDEL', shares, holder)
end

-- Reserves the next start time and returns 0, or returns the microseconds until then.
function operations.turn(interval)
  local wait = (tonumber(redis.call('GET', get_key('turn'))) or 0) - micros
  if wait > 0 then return wait end
  redis.call('SET', get_key('turn'), string.format('%.0f', micros + interval), 'PX', math.ceil(interval / 1000) + 1000)
  return 0
end

local numbers = {}
for index = 4, #ARGV do numbers[index - 3] = tonumber(ARGV[index]) end
return operations[operation](unpack(numbers))
