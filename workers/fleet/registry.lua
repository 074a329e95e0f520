-- Every change to a run's state in Redis, on Redis's own clock. ARGV: operation, run, then its arguments.
--
--   ef:runs                  hash   run -> its ActiveRun (JSON)
--   ef:workers               set    names, each with an expiring ef:worker:<name> (JSON)
--   ef:leased                set    runs that have a lease, whether or not they are in ef:runs
--   ef:retired:<worker>      flag   the autoscaler is about to remove this worker
--   ef:scaling               hash   run, or * for any -> why the autoscaler has no worker for it; expires
--   ef:<run>:state           hash   round, halt, cancelled, and when each queue became empty
--   ef:<run>:tally           hash   the fields of an OutcomeCounts
--   ef:<run>:open            hash   unfinished job -> its queue
--   ef:<run>:todo:<queue>    list   open jobs that have no message yet
--   ef:<run>:leases          zset   job -> deadline in ms
--   ef:<run>:holders         hash   job -> "<worker> <random>"
--   ef:<run>:deaths          hash   job -> its lease expiration count; each expired token -> 1
--   ef:<run>:outcomes        list   copies of committed outcomes (JSON)
--   <queue>, <queue>#1       lists  Celery's messages: the urgent ones, and the rest

local SUMMARY = '-1'
local operation, run = ARGV[1], ARGV[2]
local function get_key(name) return 'ef:' .. run .. ':' .. name end
local state, open, leases, holders = get_key('state'), get_key('open'), get_key('leases'), get_key('holders')
local clock = redis.call('TIME')
local now = clock[1] * 1000 + math.floor(clock[2] / 1000)

local function set_lease(job, token, duration_ms)
  redis.call('ZADD', leases, now + duration_ms, job)
  redis.call('HSET', holders, job, token)
  redis.call('SADD', 'ef:leased', run)
end

local function remove_lease(job)
  redis.call('ZREM', leases, job)
  redis.call('HDEL', holders, job)
  if redis.call('EXISTS', holders) == 0 then redis.call('SREM', 'ef:leased', run) end
end

local function is_ready_for_summary()
  return redis.call('ZCARD', leases) == 0
    and (redis.call('EXISTS', open) == 0 or redis.call('HEXISTS', state, 'halt') == 1)
end

local operations = {}

-- Returns the job's lease expiration count, -1 if the job is not claimable, or -2 if the worker is retired.
function operations.claim(job, token, duration_ms, worker)
  local holder = redis.call('HGET', holders, job)
  if holder ~= token then
    if holder or redis.call('HEXISTS', 'ef:runs', run) == 0 then return -1 end
    if job == SUMMARY then
      if not is_ready_for_summary() then return -1 end
    elseif redis.call('HEXISTS', open, job) == 0 or redis.call('HEXISTS', state, 'halt') == 1 then
      return -1
    end
    if redis.call('EXISTS', 'ef:retired:' .. worker) == 1 then return -2 end
  end
  set_lease(job, token, duration_ms)
  return tonumber(redis.call('HGET', get_key('deaths'), job) or 0)
end

-- Reacquires a lease that no other worker holds, even if Redis lost the run: the work on it is paid for.
function operations.renew(job, token, duration_ms)
  -- A holder that renews after expiration was only paused or partitioned, so that expiration does not count.
  if redis.call('HDEL', get_key('deaths'), token) == 1 then redis.call('HINCRBY', get_key('deaths'), job, -1) end
  local holder = redis.call('HGET', holders, job)
  if (holder and holder ~= token) or redis.call('HEXISTS', state, 'cancelled') == 1 then return 0 end
  if redis.call('HEXISTS', 'ef:runs', run) == 1 then
    if job ~= SUMMARY and redis.call('HEXISTS', open, job) == 0 then return 0 end
  elseif redis.call('HEXISTS', state, 'closed') == 1 then
    return 0
  end
  set_lease(job, token, duration_ms)
  return 1
end

-- Returns the job's queue, if it now needs a message.
function operations.release(job, token)
  if redis.call('HGET', holders, job) ~= token then return false end
  remove_lease(job)
  return redis.call('HGET', open, job)
end

-- Counts a job once, whoever finishes it. Returns the run's counts, or nothing for a repeat.
function operations.finish(job, token, counts, ...)
  if redis.call('HGET', holders, job) == token then remove_lease(job) end
  if redis.call('HDEL', open, job) == 0 then return false end
  remove_lease(job)
  for field, value in pairs(cjson.decode(counts)) do redis.call('HINCRBYFLOAT', get_key('tally'), field, value) end
  if select('#', ...) > 0 then redis.call('RPUSH', get_key('outcomes'), ...) end
  return redis.call('HGETALL', get_key('tally'))
end

-- Removes expired leases. Returns job, queue, job, queue...
function operations.expire()
  local expired = {}
  for _, job in ipairs(redis.call('ZRANGEBYSCORE', leases, '-inf', now)) do
    redis.call('HSET', get_key('deaths'), redis.call('HGET', holders, job) or '', 1)
    redis.call('HINCRBY', get_key('deaths'), job, 1)
    remove_lease(job)
    local queue = redis.call('HGET', open, job)
    if queue then
      table.insert(expired, job)
      table.insert(expired, queue)
    end
  end
  return expired
end

-- Returns the jobs to publish now. If a queue stays empty for the delay, its unleased jobs lost their messages.
function operations.feed(queue, window, republish_delay_ms)
  if redis.call('HEXISTS', state, 'halt') == 1 then return {} end
  local todo, empty_since_field = get_key('todo:' .. queue), 'quiet:' .. queue
  local depth = redis.call('LLEN', queue) + redis.call('LLEN', queue .. '#1')
  if depth > 0 or redis.call('EXISTS', todo) == 1 then
    redis.call('HDEL', state, empty_since_field)
  elseif redis.call('HSETNX', state, empty_since_field, now) == 0 and now - redis.call('HGET', state, empty_since_field) > 0 + republish_delay_ms then
    redis.call('HDEL', state, empty_since_field)
    local jobs = redis.call('HGETALL', open)
    for index = 1, #jobs, 2 do
      if jobs[index + 1] == queue and redis.call('HEXISTS', holders, jobs[index]) == 0 then
        redis.call('RPUSH', todo, jobs[index])
      end
    end
  end
  return depth < 0 + window and redis.call('LPOP', todo, window - depth) or {}
end

function operations.summary_due(republish_delay_ms)
  return is_ready_for_summary() and redis.call('SET', get_key('summary'), 1, 'NX', 'PX', republish_delay_ms) and 1 or 0
end

-- Unregisters the run, unless it was resumed meanwhile. The `closed` field fences off late holders,
-- and the halt reason remains for any concurrent writer of the summary.
function operations.close(round, ...)
  if redis.call('HGET', state, 'round') ~= round then return 0 end
  redis.call('HDEL', 'ef:runs', run)
  redis.call('HDEL', state, 'round')
  redis.call('SREM', 'ef:leased', run)
  redis.call('DEL', open, leases, holders, get_key('tally'), get_key('deaths'), get_key('outcomes'), get_key('summary'))
  for _, queue in ipairs({...}) do redis.call('DEL', queue, queue .. '#1', get_key('todo:' .. queue)) end
  redis.call('HSET', state, 'closed', 1)
  redis.call('EXPIRE', state, 86400)
  return 1
end

-- Marks a worker for removal, only if it holds no job of any run, even one that Redis lost or is being resumed.
function operations.retire(worker, duration_ms)
  for _, name in ipairs(redis.call('SMEMBERS', 'ef:leased')) do
    local jobs = redis.call('HGETALL', 'ef:' .. name .. ':holders')
    for index = 1, #jobs, 2 do
      if jobs[index + 1]:sub(1, #worker + 1) == worker .. ' ' then
        -- No worker expires the leases of a lost run.
        local deadline = tonumber(redis.call('ZSCORE', 'ef:' .. name .. ':leases', jobs[index]) or 0)
        if deadline > now or redis.call('HEXISTS', 'ef:runs', name) == 1 then return 0 end
      end
    end
  end
  redis.call('SET', 'ef:retired:' .. worker, 1, 'PX', duration_ms)
  return 1
end

return operations[operation](unpack(ARGV, 3))
